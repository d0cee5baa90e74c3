"""Names and values that MLflow accepts, for those that it would refuse."""

import hashlib
import re
import textwrap
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from tensorkeep import configs
from tensorkeep.errors import InvalidInputError

_KEY_LENGTH = 250
_VALUE_LENGTH = 6000
_ILLEGAL = re.compile(r"[^\w.\-/ :]+")
_RESERVED_ALIAS = re.compile(r"latest|v\d+", re.IGNORECASE)


def key(name: str) -> str:
    """`name` if it is a legal metric or param key; else a look-alike that no other name gets."""
    if len(name) <= _KEY_LENGTH and not _ILLEGAL.search(name) and _is_plain_path(name):
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
    parts = (part.strip(".") for part in _ILLEGAL.sub("_", name).split("/"))
    readable = "/".join(filter(None, parts))[: _KEY_LENGTH - len(digest) - 1]
    return f"{readable}-{digest}"


def value(item: object) -> str:
    """The text of a param or tag, cut to MLflow's limit."""
    text = str(item).replace("\0", "\\0").encode(errors="backslashreplace").decode()
    return text if len(text) <= _VALUE_LENGTH else text[: _VALUE_LENGTH - 1] + "…"


def params(config: Mapping[Any, Any], number: int, logged: Mapping[str, str]) -> dict[str, str]:
    """What to log for a run's `number`th config. Params are fixed: a new value gets a new key."""
    found = {}
    for name, item in configs.flatten(configs.redacted(config)).items():
        text = value(item)
        if logged.get(key(name), text) != text:
            name = f"config-{number}/{name}"
        if key(name) not in logged:
            found[key(name)] = text
    return found


def shown(text: str, *uris: str) -> str:
    """A URI, or an error that may quote these URIs, without credentials."""
    for uri in uris:
        if password := re.match(r"[^/]*//[^/:]*:(.+)@", uri):
            for form in (password[1], unquote(password[1])):
                text = re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", "***", text)
    return configs.redacted_text(text)


def failure(uri: str, error: Exception) -> str:
    if re.fullmatch(r"[\w.-]+:\d+/?", uri):
        return f"MLflow takes {uri} for a folder. Write the tracking URI as http://{uri}."
    cause = textwrap.shorten(
        shown(str(error) or type(error).__name__, uri), 400, placeholder=" […]"
    )
    return f"MLflow at {shown(uri)} failed: {cause.rstrip('.')}."


def logged_model(run: str, step: int) -> str:
    return re.sub(r"[^\w-]+", "_", run)[:200] + f"-step-{step}"


def check_promotion(name: str, alias: str | None) -> None:
    """Refuse what MLflow would, before a version is made whose alias cannot be set."""
    if (
        not name.strip()
        or len(name) > 256
        or re.search(r"[/:@?]", name)
        or not _is_plain_path(name)
    ):
        raise InvalidInputError(
            f"{name!r} cannot name an MLflow model. Use up to 256 characters, without / : @ or ?."
        )
    if alias is None:
        return
    if _RESERVED_ALIAS.fullmatch(alias):
        raise InvalidInputError(f"MLflow reserves the alias {alias!r}. Try one such as 'champion'.")
    if not re.fullmatch(r"[\w-]{1,255}", alias):
        raise InvalidInputError(
            f"{alias!r} cannot be an MLflow alias. Use up to 255 letters, digits, - and _."
        )


def _is_plain_path(name: str) -> bool:
    return not name.startswith("..") and not {"", ".", ".."} & set(name.split("/"))
