"""`Admin`, in the catalog."""

from tensorkeep.backend.local.topic import Topic
from tensorkeep.catalog import schema, tokens
from tensorkeep.records import Permissions, Token, TokenScope


class LocalAdmin(Topic):
    def initialize(self) -> bool:
        created = schema.revision(self.repo.database) is None
        self.repo.open(create=True)
        self.repo.changed(lambda tx: self.mirror.settings.remember(tx, moved=True))
        return created

    def migrate(self) -> tuple[str, str]:
        self.repo.location.forget()
        if (before := schema.revision(self.repo.database)) is None:
            self.repo.open()  # This says why there is no catalog.
        schema.migrate(self.repo.database)
        after = schema.revision(self.repo.database) or ""
        return before or after, after

    def store_url(self) -> str:
        return self.repo.store.url

    def mlflow_uri(self) -> str | None:
        return self.mirror.settings.uri

    def permissions(self) -> Permissions:
        return Permissions("manage", None, direct=True)

    def tokens(self) -> list[Token]:
        return self.repo.query(tokens.every)

    def create_token(
        self, name: str, scope: TokenScope, project: str | None, hide_secrets: bool
    ) -> str:
        with self.repo.write() as tx:
            return tokens.create(tx, name, scope, project, hide_secrets)

    def revoke_token(self, name: str) -> None:
        with self.repo.write() as tx:
            tokens.revoke(tx, name)
