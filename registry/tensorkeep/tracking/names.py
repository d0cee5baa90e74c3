"""Text for and about MLflow: names and values that it accepts, and its errors for users."""

import hashlib
import re
import shlex
import textwrap
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from tensorkeep import configs
from tensorkeep.errors import InvalidInputError
from tensorkeep.tracking.sqlite_uris import sqlite_file

_KEY_LENGTH = 250
_VALUE_LENGTH = 6000
_ILLEGAL = re.compile(r"[^\w.\-/ :]+")
# What SQLAlchemy puts around a database's own message.
_SQL = re.compile(
    r"\(\w+(?:\.\w+)+\) |\(raised as a result of .*?\)|\s*(?:\[SQL:|\(Background on).*", re.DOTALL
)
_ADVICE = {
    "UNAUTHENTICATED": "Set $MLFLOW_TRACKING_USERNAME and $MLFLOW_TRACKING_PASSWORD, or "
    "$MLFLOW_TRACKING_TOKEN, to an account that it accepts.",
    "PERMISSION_DENIED": "Ask its administrator to give this account access to the project's "
    "experiment, or to the model.",
}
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
    """The params to add for a run's `number`th config, given those already `logged`.

    MLflow's params cannot change, so a changed value gets a new key.
    """
    found = {}
    for name, item in configs.flatten_config(configs.redacted(config)).items():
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
    """A message for the user about an error of the MLflow at `uri`, with advice if there is any."""
    if re.fullmatch(r"[\w.-]+:\d+/?", uri):
        return f"MLflow takes {uri} for a folder. Write the tracking URI as http://{uri}."
    text = _SQL.sub("", str(error)) or type(error).__name__
    cause = textwrap.shorten(shown(text, uri), 400, placeholder=" […]").rstrip(".")
    advice = _ADVICE.get(code := getattr(error, "error_code", ""), "")
    if advice:
        cause = "it asks for credentials" if code == "UNAUTHENTICATED" else "permission denied"
    elif (path := sqlite_file(uri)) and re.search("readonly|unable to open|denied", text):
        advice = (
            "This user must be able to write to that file and its folder; their owner can allow "
            f"it with `chmod g+w {shlex.quote(str(path))}`."
        )
    return f"MLflow at {shown(uri)} failed: {cause}. {advice}".rstrip()


def without_logged_models(uri: str) -> str:
    """The warning for a server that is older than MLflow 3."""
    return (
        f"MLflow at {shown(uri)} is older than version 3 and has no logged models. It gets runs, "
        "params and metrics, but lists no checkpoints; `tensorkeep promote` still registers one."
    )


def logged_model(run: str, step: int) -> str:
    """The name of a checkpoint's logged model."""
    return re.sub(r"[^\w-]+", "_", run)[:200] + f"-step-{step}"


def check_promotion(name: str, alias: str | None) -> None:
    """Refuse what MLflow would, before a version is made whose alias cannot be set."""
    if not (name.strip() and re.fullmatch(r"[^/:@?]{1,256}", name) and _is_plain_path(name)):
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
