"""Training configs: read from YAML, copied into plain values, and shown without their secrets."""

from tensorkeep.configs.conventions import Naming, naming, placed
from tensorkeep.configs.loading import load_config
from tensorkeep.configs.reader import read_yaml
from tensorkeep.configs.redaction import redacted, redacted_text
from tensorkeep.configs.values import as_munch, flatten, plain, to_yaml

__all__ = [
    "Naming",
    "as_munch",
    "flatten",
    "load_config",
    "naming",
    "placed",
    "plain",
    "read_yaml",
    "redacted",
    "redacted_text",
    "to_yaml",
]
