"""The fields of pydantic's models, of either major version, without importing pydantic."""

from typing import Any

SECRET = "**********"


def is_secret_value(value: object) -> bool:
    """Whether it is a `SecretStr` or one of its kin."""
    return hasattr(type(value), "get_secret_value")


def without_pydantic(value: Any) -> Any:
    """Unwrap one level of a model, less its excluded fields. Other values stay as they are.

    `model_dump` would not do: it runs serializers and computed fields, which may spell out a
    secret, and it drops the fields that a subclass adds to the declared type.
    """
    kind = type(value)
    if hasattr(kind, "__pydantic_root_model__"):
        if kind.__pydantic_root_model__:
            return without_pydantic(value.root)
        held = vars(value)
        kept = (name for name, field in kind.model_fields.items() if field.exclude is not True)
        return {name: held[name] for name in kept if name in held} | (value.model_extra or {})
    if hasattr(kind, "__custom_root_type__"):
        if kind.__custom_root_type__:
            return without_pydantic(value.__root__)
        excluded = getattr(kind, "__exclude_fields__", None) or {}
        return {name: held for name, held in vars(value).items() if excluded.get(name) is not True}
    return value
