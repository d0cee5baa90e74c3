"""A run's tags and note: what users may give, and the dated form in which they are stored."""

import numbers
from collections.abc import Mapping
from typing import Any

from tensorkeep.errors import InvalidInputError

NOTE = ""
"""The name that the note has among the tags."""
MAX_NAME, MAX_VALUE, MAX_NOTE, MAX_TAGS = 250, 5000, 100_000, 1000
_RESERVED = ("mlflow.", "tensorkeep.")

Changes = dict[str, str | None]
"""New texts by name. None removes one."""
Annotations = dict[str, tuple[str | None, float]]
"""Each text with the time of its last change, so that a copy can tell which side's is newer."""


def changes(tags: Mapping[Any, Any] | None, note: object = None) -> Changes:
    """Check what a user gave. An empty note removes the note, and None leaves it."""
    if not isinstance(tags, Mapping | None):
        raise InvalidInputError(f"Tags are a dict such as {{'stage': 'draft'}}; got {tags!r:.80}.")
    found = {_name(name): _value(name, value) for name, value in (tags or {}).items()}
    if len(found) > MAX_TAGS:
        raise InvalidInputError(f"At most {MAX_TAGS:,} tags can be given at once.")
    if note is None:
        return found
    if not isinstance(note, str) or len(note) > MAX_NOTE:
        raise InvalidInputError(f"A note is text of up to {MAX_NOTE:,} characters.")
    return found | {NOTE: note or None}


def _name(name: object) -> str:
    if not (isinstance(name, str) and name.strip() and name.isprintable()) or name[MAX_NAME:]:
        raise InvalidInputError(
            f"A tag's name is printable text of 1 to {MAX_NAME} characters; got {name!r:.80}."
        )
    if name.startswith(_RESERVED):
        raise InvalidInputError(
            f"The tag {name!r} would replace one of the mirror's own in MLflow. Choose a name that "
            f"does not start with {' or '.join(_RESERVED)}"
        )
    return name


def _value(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | numbers.Real) or len(str(value)) > MAX_VALUE:
        raise InvalidInputError(
            f"The tag {name!r} takes text of up to {MAX_VALUE:,} characters, a number, or None to "
            f"remove it; got {value!r:.80}."
        )
    return str.__str__(value) if isinstance(value, str) else str(value)


def tags_of(stored: Annotations | None) -> dict[str, str]:
    texts = {name: text for name, (text, _) in (stored or {}).items() if name != NOTE}
    return {name: text for name, text in texts.items() if text is not None}


def note_of(stored: Annotations | None) -> str | None:
    return stored[NOTE][0] if stored and NOTE in stored else None
