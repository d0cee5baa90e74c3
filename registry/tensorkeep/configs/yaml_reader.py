"""A YAML reader that builds data from the parser's events, so no tag can ever run code."""

import codecs
import os
import re
from collections.abc import Collection, Hashable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tensorkeep.configs import limits, scalars, tags
from tensorkeep.errors import InvalidInputError, NotFoundError

_MERGE = object()
# YAML reserves a leading `@`, yet people type references such as @net without quotes. The parser
# sees a Unicode noncharacter in its place.
_AT = "\ufdd0"
_HINTS = {
    b"${": ". Inside [ ] or { }, put ${…} in quotes",
    b"```": ". Remove the Markdown fence",
}
_NO_BREAK_SPACE = "a no-break space follows the colon. Use a plain space"
_TAB = "a tab is used as indent, which YAML forbids. Indent with spaces"


def read_yaml(path: str | os.PathLike[str], *, verbatim: Collection[str] = ()) -> dict[Any, Any]:
    """Read the mapping in a YAML file.

    The values of the top-level keys in `verbatim` stay as they were typed: 007 does not become 7.
    """
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(limits.MAX_TEXT + 1)
    except FileNotFoundError:
        raise NotFoundError(f"There is no file {Path(path).absolute()}. Check the path.") from None
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > limits.MAX_TEXT:
        raise InvalidInputError(f"{path} {limits.TOO_LONG}, the limit for a YAML file.")
    value, line = parse(data, str(path), verbatim)
    if not isinstance(value, dict):
        found = "a list" if isinstance(value, list | tuple | set) else "a single value"
        cause = "the file is empty" if value is None else f"the file holds {found} at the top"
        raise _fault(str(path), line, f"{cause}. Write `key: value` lines")
    return value


def parse(data: bytes, source: str, verbatim: Collection[str] = ()) -> tuple[Any, int]:
    """The value of the one document in `data`, and the line on which it starts."""
    if not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.replace(b"@", _AT.encode())
    try:
        return _DocumentReader(data, source, verbatim).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        text = b"".join(data.splitlines()[line : line + 1])
        if text.lstrip(b" ").startswith(b"\t"):
            raise _fault(source, line, _TAB) from None
        if pasted := re.search(rb"(?m)^[^#\n:]*:\xc2\xa0", data):
            line = data.count(b"\n", 0, pasted.start())
            raise _fault(source, line, _NO_BREAK_SPACE) from None
        cause = f"not valid YAML: {error.problem}"
        if error.context_mark and error.context_mark.line != line:
            cause += f" {error.context} from line {error.context_mark.line + 1}"
        cause += "".join(hint for sign, hint in _HINTS.items() if sign in text)
        raise _fault(source, line, cause) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position)
        raise _fault(source, line, f"{error.reason}. Save the file as UTF-8 text") from None


def _fault(source: str, line: int, cause: str) -> InvalidInputError:
    return InvalidInputError(f"{source}, line {line + 1}: {cause}.")


class _Size(NamedTuple):
    """How much an anchored value holds, which each alias to it adds to the document."""

    values: int = 0
    text: int = 0
    depth: int = 0


class _DocumentReader:
    """Builds a value from the parser's events, and enforces `limits` as it goes."""

    def __init__(self, data: bytes, source: str, verbatim: Collection[str]) -> None:
        self._events = yaml.parse(data, Loader=yaml.CSafeLoader)
        self._source = source
        self._verbatim = verbatim
        self._anchors: dict[str, tuple[Any, _Size]] = {}
        self._cycles: dict[limits.Cycle, yaml.AliasEvent] = {}
        self._values = self._text = self._deepest = 0

    def document(self) -> tuple[Any, int]:
        value, line = None, 0
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (found := self._node(event, 0)) is not None:
                if value is not None:
                    raise self._fault(event, "a second document starts here. Remove the `---`")
                value, line = found, _line(event)
        # A dumped object may have cycles among its internals. Only one left in the value is wrong.
        for part in _parts(value) if self._cycles else ():
            if isinstance(part, limits.Cycle):
                cause = f"*{self._cycles[part].anchor} makes an object contain itself. Remove it"
                raise self._fault(self._cycles[part], cause)
        return value, line

    def _node(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        values, text, deepest = self._values, self._text, self._deepest
        self._deepest = depth
        if isinstance(event, yaml.ScalarEvent):
            self._count(event, 1, len(event.value), depth)
            value = self._scalar(event)
        else:
            self._count(event, 1, 0, depth)
            value = self._collection(event, depth)
        if event.anchor:
            size = _Size(self._values - values, self._text - text, self._deepest - depth)
            self._anchors[event.anchor] = value, size
        self._deepest = max(self._deepest, deepest)
        return value

    def _alias(self, event: yaml.AliasEvent, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise self._fault(
                event,
                f"*{event.anchor} names no anchor that is complete above it. "
                "If it is meant as text, quote it",
            )
        value, size = self._anchors[event.anchor]
        self._count(event, size.values, size.text, depth + size.depth)
        if isinstance(value, limits.Cycle):
            self._cycles.setdefault(value, event)
        return value

    def _count(self, event: yaml.Event, values: int, text: int, depth: int) -> None:
        self._values += values
        self._text += text
        self._deepest = max(self._deepest, depth)
        if depth > limits.MAX_DEPTH:
            raise self._fault(event, f"the file {limits.TOO_DEEP}")
        if self._values > limits.MAX_VALUES:
            raise self._fault(event, f"the file {limits.TOO_MANY}")
        if self._text > limits.MAX_TEXT:
            raise self._fault(event, f"the file {limits.TOO_LONG}")

    def _collection(self, start: Any, depth: int) -> Any:
        is_object = (start.tag or "").startswith(tags.OBJECT)
        if is_object and start.anchor:
            self._anchors[start.anchor] = limits.Cycle(), _Size(values=1)
        before = self._values
        read = self._sequence if isinstance(start, yaml.SequenceStartEvent) else self._mapping
        node = read(depth)
        try:
            value = tags.value_of(start.tag, node)
        except limits.TooManyValuesError:
            raise self._fault(start, f"the file {limits.TOO_MANY}") from None
        except ValueError as error:
            raise self._fault(start, f"{error}. Rename that key") from None
        # An array or a range expands into more values than the file spells out.
        if is_object and isinstance(value, list):
            size = sum(1 for _ in islice(_parts(value), limits.MAX_VALUES + 1))
            self._count(start, max(size - (self._values - before), 0), 0, depth)
        return value

    def _scalar(self, event: yaml.ScalarEvent) -> Any:
        event.value = event.value.replace(_AT, "@")
        if event.tag is None:
            return event.value if event.style else scalars.untagged(event.value)
        try:
            return scalars.tagged(event.tag, event.value)
        except ValueError as error:
            raise self._fault(event, f"{error}. Correct it, or remove its tag") from None

    def _sequence(self, depth: int) -> list[Any]:
        items = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            self._check_not_a_key(event)
            items.append(self._node(event, depth + 1))
        return items

    def _mapping(self, depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        lines: dict[Any, int] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._key(event, depth + 1)
            typed: Any = next(self._events)
            if _line(typed) > _line(event):
                self._check_not_a_key(typed)
            value = self._node(typed, depth + 1)
            if key is _MERGE:
                merged |= self._merged(event, value)
                continue
            if depth == 0 and key in self._verbatim and _is_respelled(typed, value):
                value = typed.value
            # The reprs are compared too, since NaN does not equal itself.
            if key in own and own[key] != value and repr(own[key]) != repr(value):
                raise self._fault(
                    event,
                    f"{key!r} was already given another value on line {lines[key] + 1}. "
                    "Remove one of the two",
                )
            own[key], lines[key] = value, _line(event)
        return merged | own

    def _check_not_a_key(self, event: Any) -> None:
        """Refuse `key: value` with a no-break space after the colon, which YAML reads as text."""
        is_plain = isinstance(event, yaml.ScalarEvent) and not event.style
        if is_plain and re.match(r"[\w.-]+:\xa0", event.value):
            raise self._fault(event, f"{_NO_BREAK_SPACE}, or quote the text")

    def _key(self, event: Any, depth: int) -> Any:
        key = self._node(event, depth)
        if isinstance(event, yaml.ScalarEvent) and event.tag is None and not event.style:
            if event.value == "<<":
                return _MERGE
            if event.value[:1].isspace():
                cause = "a no-break or other special space is used as indent. Use plain spaces"
                raise self._fault(event, cause)
            if event.value.lower() in ("on", "off", "yes", "no"):
                return event.value
        return self._hashable(event, key)

    def _hashable(self, event: yaml.Event, key: Any) -> Hashable:
        if isinstance(key, list | tuple):
            return tuple(self._hashable(event, item) for item in key)
        if not isinstance(key, Hashable):
            raise self._fault(event, "a mapping is used as a key. If {{…}} is text, quote it")
        return key

    def _merged(self, event: yaml.Event, value: Any) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        for source in reversed(value) if isinstance(value, list) else [value]:
            if not isinstance(source, dict):
                raise self._fault(event, "`<<` takes a mapping or a list of mappings")
            merged |= source
        merged.pop(tags.TAG, None)  # `<<` takes a mapping's keys, not its tag.
        return merged

    def _fault(self, event: yaml.Event, cause: str) -> InvalidInputError:
        return _fault(self._source, _line(event), cause)


def _parts(value: Any) -> Iterator[Any]:
    """`value`, and all that it holds at any depth."""
    pending = [value]
    while pending:
        yield (part := pending.pop())
        if isinstance(part, dict):
            pending += part.values()
        if isinstance(part, dict | list | tuple | set):
            pending += part


def _line(event: yaml.Event) -> int:
    return event.start_mark.line if event.start_mark else 0


def _is_respelled(event: yaml.Event, value: Any) -> bool:
    """Whether a scalar's value prints otherwise than it was typed, as 7 does for 007."""
    return isinstance(event, yaml.ScalarEvent) and value is not None and str(value) != event.value
