"""Creating and upgrading a registry on purpose."""

from tensorkeep.catalog import schema
from tensorkeep.vault.vault import Vault


def initialize(vault: Vault) -> bool:
    """True if the registry is new. An MLflow that was given replaces the one remembered."""
    created = schema.revision(vault.database) is None
    vault.open(create=True)
    vault.changed(lambda tx: vault.remember_mlflow(tx, moved=True))
    return created


def upgrade(vault: Vault) -> tuple[str, str]:
    """The schema's revision before and after."""
    if (before := schema.revision(vault.database)) is None:
        vault.open()  # This says why there is no catalog.
    schema.migrate(vault.database)
    after = schema.revision(vault.database) or ""
    return before or after, after
