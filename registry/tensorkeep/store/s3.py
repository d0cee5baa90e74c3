"""A store in S3. The endpoint, region and credentials come from the usual AWS_* variables."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING

import obstore
from obstore.exceptions import BaseError, GenericError
from obstore.store import S3Store as Client

from tensorkeep.errors import ConflictError, CorruptError, InvalidInputError, UnavailableError
from tensorkeep.store.base import MissingFileError

if TYPE_CHECKING:
    from obstore import WritableFile

PART = 16 << 20
_PARTS_AT_ONCE = 2
_RETRY_SECONDS = 120
_first_user: int | None = None


def _check_process(url: str) -> None:
    """obstore's threads do not survive a fork, and a child that calls it can crash its parent."""
    global _first_user
    _first_user = _first_user or os.getpid()
    if _first_user != os.getpid():
        raise ConflictError(
            f"{url} cannot be used in a process that was forked after its parent had used S3. "
            "Start the process with multiprocessing's 'spawn' method."
        )


def _cause(error: Exception) -> str:
    """Without the rest of S3's reply, which can quote the request's credentials."""
    text = str(error).partition("\n\nDebug source")[0]
    if reply := re.search(r"<Code>(.*?)</Code>\s*<Message>(.*?)\.?</Message>", text, re.DOTALL):
        return f"{reply[2]} ({reply[1]})"
    return " ".join(text.partition("<")[0].split()).rstrip(":.")


class S3Store:
    local = False

    def __init__(self, url: str) -> None:
        self.url = url
        self._bucket, _, self._prefix = url.removeprefix("s3://").partition("/")
        if not re.fullmatch(r"[\w.-]+", self._bucket):
            raise InvalidInputError(
                "The store's URL names no bucket. Write s3://bucket/prefix, and give the endpoint "
                "and credentials in $AWS_ENDPOINT_URL, $AWS_ACCESS_KEY_ID, $AWS_SECRET_ACCESS_KEY."
            )
        self._reached = False
        self._clients: dict[bool, Client] = {}

    def _connect(self) -> Client:
        # An address that has never answered is more likely mistyped than restarting.
        patient = self._reached
        if patient not in self._clients:
            self._clients[patient] = Client(
                self._bucket,
                prefix=self._prefix or None,
                # Plain HTTP is used only for an endpoint that says http://.
                client_options={"allow_http": True, "timeout": timedelta(minutes=5)},
                retry_config={
                    "max_retries": 100 if patient else 4,
                    "backoff": {"max_backoff": timedelta(seconds=3)},
                    "retry_timeout": timedelta(seconds=_RETRY_SECONDS),
                },
            )
        return self._clients[patient]

    @contextmanager
    def _client(self, verb: str, name: str) -> Iterator[Client]:
        _check_process(self.url)
        try:
            yield self._connect()
            self._reached = True
        except (BaseError, OSError, ValueError) as error:
            where, cause = f"{self.url}/{name}", _cause(error)
            if verb == "read":
                if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in cause:
                    raise MissingFileError(f"{where} is missing") from None
                if isinstance(error, GenericError) and "416 Range Not Satisfiable" in str(error):
                    raise CorruptError(f"{where} is cut short") from None
            raise UnavailableError(
                f"Cannot {verb} {where}: {cause}. Check that the bucket exists, and "
                "$AWS_ENDPOINT_URL, $AWS_REGION and the credentials; then try again."
            ) from None

    def create(self, name: str) -> "_Upload":
        return _Upload(self, name)

    def put(self, name: str, data: bytes) -> None:
        with self._client("write", name) as client:
            client.put(name, data, use_multipart=False)

    def open(self, name: str) -> "_Download":
        return _Download(self, name)

    def get(self, name: str) -> bytes:
        with self._client("read", name) as client:
            return client.get(name).bytes().to_bytes()

    def size(self, name: str) -> int | None:
        with suppress(MissingFileError), self._client("read", name) as client:
            return client.head(name)["size"]
        return None

    def list(self, prefix: str) -> Iterator[tuple[str, int]]:
        with self._client("list", prefix) as client:
            for page in client.list(prefix or None, chunk_size=1000):
                yield from ((each["path"], each["size"]) for each in page)

    def delete(self, name: str) -> None:
        with self._client("delete", name) as client, suppress(FileNotFoundError):
            client.delete(name)


class _Upload:
    """One request if it is smaller than a part; else a multipart upload."""

    def __init__(self, store: S3Store, name: str) -> None:
        self._store, self._name = store, name
        with store._client("write", name) as client:
            self._file: WritableFile | None = obstore.open_writer(
                client, name, buffer_size=PART, max_concurrency=_PARTS_AT_ONCE
            )

    def write(self, data: bytes | memoryview) -> None:
        assert self._file
        with self._store._client("write", self._name):
            # A copy: the part may be sent, or sent again, after this has returned.
            self._file.write(bytes(data))

    def finish(self) -> None:
        assert self._file
        with self._store._client("write", self._name):
            self._file.close()
        self._file = None

    def abort(self) -> None:
        # Unclosed, it never becomes an object. The bucket's lifecycle rule removes its parts.
        self._file = None


class _Download:
    def __init__(self, store: S3Store, name: str) -> None:
        self._store, self._name = store, name

    def read_into(self, offset: int, into: memoryview) -> None:
        if not into:
            return
        with self._store._client("read", self._name) as client:
            data = memoryview(client.get_range(self._name, start=offset, length=len(into)))
        if len(data) != len(into):
            raise CorruptError(f"{self._store.url}/{self._name} is cut short")
        into[:] = data

    def close(self) -> None:
        pass
