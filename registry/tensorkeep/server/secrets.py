"""A manifest as a token that may not see secrets gets it."""

from dataclasses import replace

from tensorkeep import configs
from tensorkeep.configs.redaction import HIDDEN, is_secret
from tensorkeep.errors import CorruptError
from tensorkeep.store import tree
from tensorkeep.store.manifest import Manifest


def hidden_in(manifest: Manifest) -> Manifest:
    """In the state too: Lightning and many scripts save a copy of the config there."""
    label = replace(manifest.label, config=configs.redacted(manifest.label.config))
    return replace(manifest, label=label, tree=_hidden(None, manifest.tree))


def _hidden(key: tree.Node, node: tree.Node) -> tree.Node:
    if isinstance(key, str) and _is_secret(key, node):
        return HIDDEN
    if isinstance(node, str):
        return configs.redacted_text(node)
    if isinstance(node, list):
        return [_hidden(None, item) for item in node]
    if isinstance(node, dict) and "items" in node:
        keys = node.get("keys") or [None] * len(node["items"])
        return node | {"items": list(map(_hidden, keys, node["items"]))}
    return node


def _is_secret(key: str, node: tree.Node) -> bool:
    try:
        return is_secret(key, "any text") and is_secret(key, tree.decode(node))
    except CorruptError:  # It holds tensors, as a layer with such a name does.
        return False
