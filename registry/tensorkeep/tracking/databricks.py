"""Recognizing Databricks from a URI, without connecting. tensorkeep cannot mirror to it."""

import re

from tensorkeep.errors import InvalidInputError

_URI = re.compile(r"\s*databricks(-uc)?(:|\s*$)", re.IGNORECASE)


def is_named(uri: str | None) -> bool:
    return bool(uri and _URI.match(uri))


def refuse(uri: str | None, what: str) -> None:
    """Raise InvalidInputError if the URI names Databricks. `what` says where the URI came from."""
    if is_named(uri):
        raise InvalidInputError(
            f"{what} names Databricks, which tensorkeep cannot mirror to: its experiments and "
            "Unity Catalog differ from MLflow's own. Use another MLflow, or none: pass "
            "mlflow=False, or run `tensorkeep init --mlflow off`."
        )
