"""Copying a config into plain values, flattening it, and writing it as YAML."""

import argparse
import dataclasses
import datetime
import enum
import inspect
import re
import sys
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import yaml
from munch import Munch, munchify

from tensorkeep.configs import limits, scalars
from tensorkeep.configs.conventions import complete_columns
from tensorkeep.configs.pydantic_models import SECRET, is_secret_value, without_pydantic
from tensorkeep.errors import InvalidInputError


def plain(config: object) -> dict[Any, Any]:
    """A deep copy of a config, as a dict that holds plain values only."""
    if config is None:
        return {}
    if _entries(without_pydantic(config)) is None:
        hint = " Read a file with load_config." if isinstance(config, str | PurePath) else ""
        raise InvalidInputError(
            "A config is a Munch, dict, Namespace, dataclass or pydantic model, not "
            f"{type(config).__name__}.{hint}"
        )
    result = copied(config, "The config")
    complete_columns(result)
    return result


def copied(config: object, source: str) -> dict[Any, Any]:
    """Like `plain`, but without `complete_columns`. `source` names the config in errors."""
    result: dict[Any, Any] = _Copier(source).copy(config, 0)
    return result


def as_munch(config: dict[Any, Any]) -> Munch:
    return munchify(config)


def flatten_config(config: Mapping[Any, Any]) -> dict[str, Any]:
    """Flatten a nested config, as `diff`, MLflow's params and the dashboard show it.

    Args:
        config: A Munch or any other mapping.

    Returns:
        Each value under its dotted key, such as `"optimizer.lr"`. Lists and empty mappings are
        values. If two keys are spelled the same, the later one gets a `'` added.

    Example:
        tk.flatten_config({"optimizer": {"lr": 0.1}})  # {"optimizer.lr": 0.1}
    """
    flat: dict[str, Any] = {}
    _add_leaves(flat, config, "")
    return flat


def to_yaml(config: Mapping[Any, Any]) -> str:
    """YAML that any reader opens, so tuples are written as lists and paths as text."""
    return yaml.dump(
        copied(config, "The config"), None, _Dumper, sort_keys=False, allow_unicode=True
    )


def _add_leaves(flat: dict[str, Any], config: Mapping[Any, Any], prefix: str) -> None:
    for key, value in config.items():
        name = f"{prefix}{key}"
        if type(value) not in (str, int, float) and isinstance(value, (dict, Mapping)) and value:
            _add_leaves(flat, value, f"{name}.")
            continue
        while name in flat:  # {"a.b": 1, "a": {"b": 2}}, or 1 beside "1"
            name += "'"
        flat[name] = value


def _entries(value: object) -> Mapping[Any, Any] | None:
    """The keys and values of anything that counts as a mapping in a config; else None."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    return None


def _without_omegaconf(value: Any) -> Any:
    """Unwrap one level of an OmegaConf container. `???` and failed interpolations stay text."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or not isinstance(value, omegaconf.Container):
        return value
    typed = omegaconf.OmegaConf.to_container(value, resolve=False)
    if isinstance(typed, dict | list):
        for key in list(typed) if isinstance(typed, dict) else range(len(typed)):
            with suppress(omegaconf.errors.OmegaConfBaseException):
                typed[key] = value[key]
    return typed


def _scalar(value: Any) -> Any:
    if value is None or isinstance(value, bool | PurePath | datetime.date):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if inspect.isclass(value) or inspect.isfunction(value):
        # A function's repr holds its address, which would make equal configs differ.
        return f"{value.__module__}.{value.__qualname__}"
    return str(value)


class _Copier:
    """Copies a value into plain ones, and enforces `limits` as it goes."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._values = self._text = 0

    def copy(self, value: Any, depth: int) -> Any:
        self._values += 1
        self._require(depth <= limits.MAX_DEPTH, limits.TOO_DEEP)
        self._require(self._values <= limits.MAX_VALUES, limits.TOO_MANY)
        value = without_pydantic(value)
        if is_secret_value(value):
            return SECRET
        if isinstance(value, enum.Enum):
            return self.copy(value.value, depth)
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            self._require(value.size <= limits.MAX_VALUES, limits.TOO_MANY)
            value = value.tolist()
        value = _without_omegaconf(value)
        if (entries := _entries(value)) is not None:
            return {self._key(k, depth + 1): self.copy(v, depth + 1) for k, v in entries.items()}
        if isinstance(value, Set):
            return {self._key(item, depth + 1) for item in value}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
            items = [self.copy(item, depth + 1) for item in value]
            return tuple(items) if isinstance(value, tuple) else items
        value = _scalar(value)
        if isinstance(value, str | bytes):
            self._text += len(value)
            self._require(self._text <= limits.MAX_TEXT, limits.TOO_LONG)
        return value

    def _key(self, key: Any, depth: int) -> Any:
        copy = self.copy(key, depth)
        try:
            hash(copy)
        except TypeError:
            return str(key)
        return copy

    def _require(self, within: bool, cause: str) -> None:
        if not within:
            raise InvalidInputError(f"{self._source} {cause}. Keep bulk data out of configs.")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, PurePath):
            data = str(data)
        if isinstance(data, str) and re.search("[\x85\xa0\u2028\u2029]", data):
            # Escaped, since readers take these for line breaks or for pasted spaces.
            return self.represent_scalar(scalars.STANDARD + "str", data, style='"')
        if isinstance(data, str) and not isinstance(scalars.untagged(data), str):
            # Quoted, or text such as '1e-4' would be read back as a number.
            return self.represent_scalar(scalars.STANDARD + "str", data, style="'")
        if isinstance(data, datetime.datetime):  # Subclasses too, such as pandas' Timestamp.
            return self.represent_datetime(data)
        return super().represent_data(data)
