"""A retention policy from a YAML file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorkeep.configs import read_yaml
from tensorkeep.errors import InvalidInputError
from tensorkeep.retention.policy import Keep, from_rules


def read_policy(path: Path, overrides: Mapping[str, Any]) -> Keep:
    """Read the rules at the top of a file, or under its `keep` key. `overrides` win over them."""
    rules = read_yaml(path)
    if isinstance(rules.get("keep"), dict):
        rules = rules["keep"]
    spelled = {key: str(key).lower().replace("-", "_") for key in rules}
    kept = {key: value for key, value in rules.items() if spelled[key] not in overrides}
    try:
        return from_rules(kept | dict(overrides))
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None
