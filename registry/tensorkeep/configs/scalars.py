"""The values of YAML scalars: as in PyYAML, except for surprises such as `1e-4` being text."""

import math
import re
from typing import Any

import yaml

STANDARD = "tag:yaml.org,2002:"

_INTEGER = re.compile(r"[-+]?[0-9][0-9_]*")
_FLOAT = re.compile(r"[-+]?([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?")
_BASE_60 = re.compile(r"[-+]?[0-9_]+:[0-9_:.]+")
_LONGEST_NUMBER = 1000
_TYPES = {"str", "int", "float", "bool", "null", "binary", "timestamp"}
_PYTHON_TYPES = {"unicode": "str", "long": "int", "none": "null", "bytes": "binary"}

_constructor = yaml.constructor.SafeConstructor()
_resolver = yaml.resolver.Resolver()


def untagged(text: str) -> Any:
    """The value of a scalar with neither quotes nor a tag."""
    if len(text) > _LONGEST_NUMBER:
        return text
    if (bare := text.strip("\xa0 ")) != text and "\xa0" in text:  # Pasted from a web page.
        return text if isinstance(value := untagged(bare), str) or not bare else value
    try:
        if _INTEGER.fullmatch(text):
            return int(text)  # 010 is ten, as in YAML 1.2.
        if _FLOAT.fullmatch(text):
            # What overflows, such as 12e4567, is a commit hash rather than a number.
            return float(text) if math.isfinite(float(text)) else text
        if _BASE_60.fullmatch(text):
            return text  # A time limit of 12:30:00 is not the number 45000.
        tag = _resolver.resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call]
        kind = tag.removeprefix(STANDARD)
        return _construct(kind, text) if kind in _TYPES else text
    except ValueError:
        return text  # It only looks like a date or a number: 2024-13-45.


def tagged(tag: str, text: str) -> Any:
    """The value of a scalar with a tag. Raises ValueError if the text is not of that type."""
    kind = tag.removeprefix(STANDARD).removeprefix("python/")
    kind = _PYTHON_TYPES.get(kind, kind)
    if kind in _TYPES:
        return _construct(kind, text)
    if tag.startswith(STANDARD + "python/"):
        return text or kind.partition(":")[2]  # The dotted name in !!python/name:torch.nn.ReLU
    return text if tag == "!" else f"{tag} {text}".strip()


def _construct(kind: str, text: str) -> Any:
    construct = _constructor.yaml_constructors[STANDARD + kind]
    try:
        return construct(_constructor, yaml.ScalarNode(STANDARD + kind, text))
    except (ValueError, LookupError, AttributeError, yaml.YAMLError):
        raise ValueError(f"the value is not a valid {kind}") from None
