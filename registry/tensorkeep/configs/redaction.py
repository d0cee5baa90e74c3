"""Hides a config's secrets before it is shown or sent anywhere."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

HIDDEN = "***"
_PLAIN = frozenset({int, float, bool, type(None)})

# Only the end of a key says what its value is: `password_file` and `token_list` are no secrets.
_SECRET = re.compile(
    r"(password|passwd|passphrase|secret|credential|apikey)s?$"
    r"|(^|_)(pwd|authorization|cookie|(db|user|smtp|proxy)_pass)$"
    r"|(^|_)(api|access|account|auth|secret|private|license|encryption|signing|wandb|openai)_keys?$"
)
# A model's special tokens, such as `pad_token`, are not secrets.
_VOCABULARY = re.compile(
    r"(^|_)(pad|padding|bos|eos|sos|eot|unk|unknown|oov|sep|cls|class|mask|blank|start|end|stop"
    r"|special|image|video|audio|placeholder|initializer|delimiter|prefix|suffix|per)_token$"
)
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+")
# A password may hold `@` and `/`, but digits followed by `/` are a port.
_URL_PASSWORD = re.compile(r"(://[^\s/:]{0,256}:)(?!\d+/)\S{1,2048}@")
_URL_TOKEN = re.compile(r"(https?://)[\w-]{20,}@")
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)=([^\s&;?]+)")


def redacted(config: Mapping[Any, Any]) -> dict[Any, Any]:
    """A copy with `***` for the values of secret-looking keys and for passwords in URLs."""
    found = {k: v if type(v) in _PLAIN else _redacted(v) for k, v in config.items()}
    for key in _suspects(*config):
        if is_secret(str(key), config[key]):
            found[key] = HIDDEN
    return found


@lru_cache(1024, typed=True)  # The runs of a sweep have the same keys.
def _suspects(*keys: Any) -> list[Any]:
    return [key for key in keys if _kind(str(key))]


def redacted_text(text: str) -> str:
    """`text` without the passwords in its URLs or the values of pairs such as `token=…`."""
    if "=" not in text and "://" not in text:
        return text
    text = _URL_TOKEN.sub(rf"\1{HIDDEN}@", _URL_PASSWORD.sub(rf"\1{HIDDEN}@", text))
    return _ASSIGNMENT.sub(
        lambda pair: f"{pair[1]}={HIDDEN}" if is_secret(pair[1], pair[2]) else pair[0], text
    )


def _redacted(value: Any) -> Any:
    if isinstance(value, str):
        return redacted_text(value)
    if isinstance(value, (list, tuple, set)):
        return type(value)(map(_redacted, value))
    return redacted(value) if isinstance(value, (dict, Mapping)) else value


def is_secret(key: str, value: Any) -> bool:
    kind = _kind(key)
    if kind is None or value is None or isinstance(value, bool) or value == "":
        return False
    return kind == "secret" or (isinstance(value, str | bytes) and value[:1] not in ("<", "["))


@lru_cache(4096)
def _kind(key: str) -> Literal["secret", "token"] | None:
    name = _WORD_BREAK.sub("_", key).lower().rstrip("_0123456789")
    if name.endswith("token"):
        return None if _VOCABULARY.search(name) else "token"
    return "secret" if _SECRET.search(name) else None
