"""The server's bearer tokens. Only a token's hash is stored."""

import hashlib
import secrets
from typing import Any

import sqlalchemy as sa

from tensorkeep.catalog.database import Tx
from tensorkeep.catalog.tables import tokens
from tensorkeep.errors import ConflictError, NotFoundError
from tensorkeep.records import Token, TokenScope, moment


def _digest(secret: str) -> str:
    # A secret is 256 random bits, so a slow, salted hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


def _token(r: Any) -> Token:
    dates = moment(r.created), r.revoked and moment(r.revoked)
    return Token(r.name, r.scope, r.project, *dates, bool(r.hide_secrets))


def create(
    tx: Tx, name: str, scope: TokenScope, project: str | None, hide_secrets: bool = False
) -> str:
    """Add a token and return its secret. The name of a revoked token may be used again."""
    tx.execute(tokens.delete().where(tokens.c.name == name, tokens.c.revoked.is_not(None)))
    secret = f"tk_{secrets.token_hex(32)}"
    row = {"name": name, "digest": _digest(secret), "scope": scope, "project": project}
    insert = tx.upsert(tokens).values(**row, created=tx.now, hide_secrets=hide_secrets)
    if tx.first(insert.on_conflict_do_nothing().returning(tokens.c.name)) is None:
        raise ConflictError(
            f"There is a token named {name!r} already. Choose another name, or revoke it first."
        )
    return secret


def every(tx: Tx) -> list[Token]:
    return [_token(row) for row in tx.rows(sa.select(tokens).order_by(tokens.c.created))]


def revoke(tx: Tx, name: str) -> None:
    when = sa.func.coalesce(tokens.c.revoked, tx.now)
    if not tx.execute(tokens.update().where(tokens.c.name == name).values(revoked=when)):
        raise NotFoundError(f"No token named {name!r}. `tensorkeep token list` lists all.")


def find(tx: Tx, secret: str) -> Token | None:
    """The token with this secret; None if it is unknown or revoked."""
    valid = tokens.c.digest == _digest(secret), tokens.c.revoked.is_(None)
    row = tx.first(sa.select(tokens).where(*valid))
    return _token(row) if row else None


def hold_id(token: Token, chosen: str) -> str:
    """The catalog's id for a hold that a client has named. No other token gets the same id."""
    return _digest(ascii((token.name, token.created.timestamp(), chosen)))[:40]
