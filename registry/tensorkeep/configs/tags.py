"""What a tag on a YAML mapping or list means. A tag is only ever compared as text.

`yaml.dump` writes an object as the recipe that pickle would follow: a callable's name, its
arguments, its state and its items. The plain value is read out of that recipe.
"""

import datetime
import re
import uuid
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from tensorkeep.configs import limits
from tensorkeep.configs.scalars import STANDARD

TAG = "_tag_"
ITEMS = "_items_"
OBJECT = STANDARD + "python/object"

_PLAIN = {"!", "!munch.Munch"} | {
    STANDARD + n for n in ("map", "seq", "python/dict", "python/list")
}
_RECIPE = {"args", "state", "listitems", "dictitems"}
# Classes whose state holds the value under one key, beside internal attributes.
_HOLDERS = {
    r"omegaconf\.(dict|list)config\.\w+": "_content",
    r"omegaconf\.nodes\.\w+": "_val",
    r"ml_collections\.[\w.]+\.ConfigDict": "_fields",
    r"ml_collections\.[\w.]+\.FieldReference": "_value",
    r"collections\.User(Dict|List|String)": "data",
    r"box\.box_list\.BoxList": "items",
}
# Containers that are dumped as their internal attributes alone when they are empty.
_EMPTY = {"ruamel.yaml.comments.CommentedMap": dict, "ruamel.yaml.comments.CommentedSeq": list}
_UNKNOWN = object()


def value_of(tag: str | None, node: Any) -> Any:
    """The value of a mapping or list with this tag. A tag with no known meaning is kept as text.

    Raises:
        ValueError: The tag cannot be kept, since the mapping uses its key.
    """
    if tag is None or tag in _PLAIN:
        return node
    try:
        value = _known(tag.removeprefix(STANDARD), node)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, SystemError):
        value = _UNKNOWN  # The name is a known one, but the rest has another form.
    if value is not _UNKNOWN:
        return value
    text = tag.replace(STANDARD, "!!")
    if isinstance(node, list):
        return {TAG: text, ITEMS: node}
    if TAG in node:
        raise ValueError(f"the tag {text} is kept under {TAG!r}, which this mapping already has")
    return {TAG: text} | node


def _known(tag: str, node: Any) -> Any:
    kind, _, name = tag.partition(":")
    match kind, node:
        case "python/tuple" | "!tuple", list():
            return tuple(node)
        case "set", dict():
            return set(node)
        case "omap", list():
            return {key: value for entry in node for key, value in entry.items()}
        case "pairs", list():
            return [pair for entry in node for pair in entry.items()]
        case "python/object", dict():
            return _from_state(name, node)
        case "python/object/apply" | "python/object/new", list():
            return _from_arguments(name, node, new=kind.endswith("new"))
        case "python/object/apply" | "python/object/new", dict() if node.keys() <= _RECIPE:
            return _from_recipe(name, node, new=kind.endswith("new"))
    return _UNKNOWN


def _from_state(name: str, state: dict[Any, Any]) -> Any:
    """The plain value of an object of the class `name`, from its dumped attributes."""
    for pattern, key in _HOLDERS.items():
        if re.fullmatch(pattern, name):
            return state[key]
    if name in _EMPTY:
        return _EMPTY[name]()
    if name == "uuid.UUID":
        return str(uuid.UUID(int=state["int"]))
    if "__immutable__" in state or "_box_config" in state:  # An empty yacs node or Box.
        return {}
    if "_modules" in state:  # A torch module, such as a loss, keeps the tag that names its class.
        return _UNKNOWN
    return state.get("__dict__", state)  # pydantic's models


def _from_recipe(name: str, recipe: dict[str, Any], *, new: bool) -> Any:
    """The plain value of a dumped call that has a state or items besides its arguments."""
    if "dictitems" in recipe:
        return dict(recipe["dictitems"])
    if "listitems" in recipe:
        return list(recipe["listitems"])
    if name.startswith("numpy."):
        return _from_numpy(name, recipe.get("args", []), recipe["state"])
    if "args" in recipe:
        # A subclass of a built-in type that has attributes too, as ruamel's numbers do.
        return _from_arguments(name, recipe["args"], new=True) if new else _UNKNOWN
    match recipe["state"]:
        case dict() as state:
            return _from_state(name, state)
        case (None | dict() as state, dict() as slots):
            return (state or {}) | slots
        case limits.Cycle():  # An empty mapping that is its own __dict__.
            return {}
    return _UNKNOWN


def _from_arguments(name: str, arguments: list[Any], *, new: bool) -> Any:
    """The plain value of a dumped call of `name`; with `new`, of that class's `__new__`."""
    module, _, last = name.replace("__builtin__", "builtins").rpartition(".")
    if module.partition(".")[0] == "pathlib":
        return str((PureWindowsPath if "Windows" in last else PurePosixPath)(*arguments))
    if module.partition(".")[0] == "numpy":
        return _from_numpy(name, arguments, ())
    match f"{module}.{last}", arguments:
        case "collections.OrderedDict" | "builtins.dict", [list() | dict() as items]:
            return dict(items)
        # With no items, only its name tells an OrderedDict's subclass from any other class.
        case _, [] if last.lower().endswith("dict"):
            return {}
        case "collections.defaultdict", [str() | None]:
            return {}
        case "ruamel.yaml.scalarbool.ScalarBoolean", [value]:
            return bool(value)
        case "collections.deque", _:
            return list(arguments[0]) if arguments else []
        case "builtins.set" | "builtins.frozenset", [] | [list()]:
            return set(*arguments)
        case "builtins.range", _:
            if len(range(*arguments)) > limits.MAX_VALUES:
                raise limits.TooManyValuesError
            return list(range(*arguments))
        case "builtins.bytearray", [str() as text, "latin-1"]:
            return text.encode("latin-1")
        case "builtins.getattr", [str() as owner, str() as member]:
            return f"{owner}.{member}"
        case "datetime.timedelta", _:
            return str(datetime.timedelta(*arguments))
        case "datetime.time", _:
            return str(datetime.time(*arguments))
        case "fractions.Fraction", [int() as numerator, int() as denominator]:
            return f"{numerator}/{denominator}"
        case "re._compile", [pattern, _]:
            return pattern
        case "torch.device", [str()] | [str(), int()]:
            return ":".join(map(str, arguments))
        case "torch._utils._rebuild_parameter", [values, _, _]:
            return values
        case "torch._utils._rebuild_tensor_v2", [stored, offset, shape, strides, _, _]:
            from tensorkeep.configs import arrays

            return arrays.tensor(stored[ITEMS][0], offset, shape, strides)
        # An Enum, or a subclass of a built-in type. Only its capital tells a class from a function.
        case _, [value] if last.lstrip("_")[:1].isupper():
            return value
        case _, [_, _, *_] if new:  # A named tuple.
            return tuple(arguments)
    return _UNKNOWN


def _from_numpy(name: str, arguments: list[Any], state: Any) -> Any:
    from tensorkeep.configs import arrays  # Few configs need NumPy, which is slow to import.

    match name.rpartition(".")[2]:
        case "dtype":
            return arrays.dtype_name(arguments[0], state)
        case "scalar":
            return arrays.scalar(*arguments)
        case "_reconstruct":
            return arrays.array(*state[1:])
    return _UNKNOWN
