"""`load_config`: a YAML file and command-line overrides, as a Munch."""

import difflib
import logging
import os
from collections.abc import Iterable
from typing import Any

from munch import Munch

from tensorkeep.configs import scalars, yaml_reader
from tensorkeep.configs.plain_values import as_munch, copied, plain
from tensorkeep.errors import InvalidInputError

logger = logging.getLogger(__name__)


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Munch:
    """Read a YAML config, and apply overrides to it.

    Nothing that the file names is imported or called: objects that `yaml.dump` wrote are read as
    plain values. `1e-4` is a float, and `${…}` stays text.

    Args:
        path: The YAML file, which holds a mapping.
        overrides: Texts of the form `"dotted.key=value"`, where the value is read as in a file and
            a number in the key picks an item of a list. A key that the file lacks is added, with a
            logged warning.

    Returns:
        A Munch: a dict whose keys are attributes too, at every level.

    Raises:
        NotFoundError: There is no such file.
        InvalidInputError: The file cannot be read, is not a valid YAML mapping or is too large; or
            an override cannot be applied.

    Example:
        config = tk.load_config("train.yaml", overrides=["optimizer.lr=3e-4"])
        config.optimizer.lr  # 0.0003
    """
    # Aliases share one object. Copy, so that overriding one does not change the others.
    config = copied(yaml_reader.read_yaml(path, verbatim=["run_id"]), str(path))
    for override in [overrides] if isinstance(overrides, str) else overrides:
        dotted, equals, text = (part.strip() for part in str(override).partition("="))
        if not equals or "" in dotted.split("."):
            raise InvalidInputError(
                f"The override {dotted!r} is not of the form key=value, such as optimizer.lr=3e-4."
            )
        _assign(config, dotted.split("."), _value(dotted, text), dotted)
    return as_munch(plain(config))


def _value(dotted: str, text: str) -> Any:
    # Only these are parsed as YAML. In other text, `#`, `: ` and `@` are ordinary characters.
    if text.startswith(("[", "{", "'", '"', "!!")):
        return yaml_reader.parse(
            text.encode(errors="surrogateescape"), f"The override of {dotted}"
        )[0]
    value = scalars.untagged(text)
    return text if dotted == "run_id" and value is not None and str(value) != text else value


def _assign(node: Any, parts: list[str], value: Any, dotted: str) -> Any:
    """`node` with `value` at `parts`. Mappings are changed in place."""
    if not parts:
        return value
    if isinstance(node, list | tuple):
        index = scalars.untagged(parts[0])
        if type(index) is not int or not -len(node) <= index < len(node):
            raise InvalidInputError(
                f"Cannot override {dotted}: {parts[0]!r} is no index in a list of {len(node)}."
            )
        items = list(node)
        items[index] = _assign(items[index], parts[1:], value, dotted)
        return type(node)(items)
    if node is None:
        for part in reversed(parts):
            value = {part: value}
        return value
    if not isinstance(node, dict):
        raise InvalidInputError(
            f"Cannot override {dotted}: what stands before {parts[0]!r} is a single value."
        )
    keys = {str(key): key for key in node}
    for end in range(1, len(parts) + 1):  # A key may itself hold dots.
        if (name := ".".join(parts[:end])) in keys:
            node[keys[name]] = _assign(node[keys[name]], parts[end:], value, dotted)
            return node
    near = "".join(f" Did you mean {k!r}?" for k in difflib.get_close_matches(parts[0], keys, 1))
    logger.warning("The override of %s adds %r, which the config lacks.%s", dotted, parts[0], near)
    node[parts[0]] = _assign(None, parts[1:], value, dotted)
    return node
