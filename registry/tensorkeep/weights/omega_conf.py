"""Saving and restoring OmegaConf configs, where reading an item may raise or run a resolver."""

import copy
import dataclasses
import sys
from typing import Any


def is_config(value: Any) -> bool:
    # OmegaConf is optional, and no config can exist unless it has been imported.
    kind = getattr(sys.modules.get("omegaconf"), "Container", None)
    return kind is not None and isinstance(value, kind)


def contents(config: Any) -> Any:
    """The config as plain dicts and lists. A missing or unresolvable value stays text."""
    omegaconf = sys.modules["omegaconf"]
    raw = omegaconf.OmegaConf.to_container(config)
    if not isinstance(raw, dict | list):
        return raw
    for key in list(raw) if isinstance(raw, dict) else range(len(raw)):
        try:
            value = config[key]
        except omegaconf.errors.OmegaConfBaseException:
            continue
        raw[key] = contents(value) if is_config(value) else value
    return raw


def config_like(values: Any, old: Any) -> Any:
    """A config with the flags and schema of `old` that holds `values`."""
    if contents(old) == values:
        return old
    config = copy.deepcopy(old)
    _assign(config, values)
    return config


def set_item(config: Any, key: Any, value: Any) -> None:
    values = contents(config)
    values[key] = value
    _assign(config, values)


def _assign(config: Any, values: Any) -> None:
    """Replace the contents of a config, even if it is read-only or has a fixed set of keys."""
    omegaconf = sys.modules["omegaconf"]
    with omegaconf.flag_override(config, ["readonly", "struct"], [False, False]):
        if isinstance(values, list):
            config[:] = _escaped(values)
            return
        raw = omegaconf.OmegaConf.to_container(config)
        for key in raw.keys() - values.keys():
            del config[key]
        for key, value in values.items():
            if isinstance(value, dict) and isinstance(raw.get(key), dict):
                _assign(config[key], value)
            else:
                config[key] = _escaped(value)


def _escaped(value: Any) -> Any:
    """Escape each `${`: text from a checkpoint must not interpolate and call a resolver."""
    if dataclasses.is_dataclass(value):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_escaped, value)]
    if type(value) is not str:
        return value
    *heads, tail = value.split("${")
    # Backslashes just before the escape would escape it in turn, so they are doubled.
    doubled = (head + "\\" * (len(head) - len(head.rstrip("\\"))) for head in heads)
    return "\\${".join([*doubled, tail])
