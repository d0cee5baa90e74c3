"""Training configs: read from YAML, copied into plain values, and shown without their secrets."""

from tensorkeep.configs.config_file import load_config
from tensorkeep.configs.conventions import Naming, naming, placed
from tensorkeep.configs.plain_values import as_munch, flatten_config, plain, to_yaml
from tensorkeep.configs.redaction import redacted, redacted_text
from tensorkeep.configs.yaml_reader import read_yaml

__all__ = [
    "Naming",
    "as_munch",
    "flatten_config",
    "load_config",
    "naming",
    "placed",
    "plain",
    "read_yaml",
    "redacted",
    "redacted_text",
    "to_yaml",
]
