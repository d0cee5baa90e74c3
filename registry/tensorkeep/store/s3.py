"""A store in S3."""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING

import obstore
from obstore.exceptions import BaseError, GenericError
from obstore.store import S3Store as Client

from tensorkeep.errors import ConflictError, CorruptError, InvalidInputError, UnavailableError
from tensorkeep.store.aws import Account, find_account, without_program_output
from tensorkeep.store.base import MissingFileError

if TYPE_CHECKING:
    from obstore import WritableFile

PART = 16 << 20
_PARTS_AT_ONCE = 2
_RETRY_SECONDS = 120
_PART_PATIENCE = 4
"""The read timeout runs while a part is being sent, so parts get this many times as long."""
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


def _silence_seconds() -> float:
    text = os.environ.get("TENSORKEEP_S3_TIMEOUT_SECONDS") or "30"
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", text) or not float(text):
        raise InvalidInputError(
            f"$TENSORKEEP_S3_TIMEOUT_SECONDS is {text!r}; set a number above 0, such as 60."
        )
    return float(text)


def _timed_out(error: Exception) -> bool:
    return "TimedOut" in str(error)


@contextmanager
def _again_after_timeout(deadline: float) -> Iterator[None]:
    """Swallow a timeout until the deadline, so that the caller's loop tries again.

    obstore retries what stalls, except for a deletion and the body of a listing.
    """
    try:
        yield
    except GenericError as error:
        if not _timed_out(error) or time.monotonic() > deadline:
            raise


def _cause(error: Exception) -> str:
    """An error's code and message, without the rest of S3's reply, which can quote credentials."""
    text = without_program_output(str(error)).partition("\n\nDebug source")[0]
    if reply := re.search(r"<Code>(.*?)</Code>\s*<Message>(.*?)\.?</Message>", text, re.DOTALL):
        return f"{reply[2]} ({reply[1]})"
    return " ".join(text.partition("<")[0].split()).rstrip(":.")


class S3Store:
    remote, keeps_open_files = True, False

    def __init__(self, url: str) -> None:
        self.url = url
        self._bucket, _, self._prefix = url.removeprefix("s3://").partition("/")
        if not re.fullmatch(r"[\w.-]+", self._bucket):
            raise InvalidInputError(
                "The store's URL names no bucket. Write s3://bucket/prefix, and give the endpoint "
                "and credentials in $AWS_ENDPOINT_URL, $AWS_ACCESS_KEY_ID, $AWS_SECRET_ACCESS_KEY."
            )
        self._reached = False
        self._account: Account | None = None
        self._clients: dict[tuple[bool, bool], Client] = {}
        self._connecting = threading.Lock()

    def _connect(self, parts: bool) -> Client:
        # An address that has never answered is more likely mistyped than restarting.
        patient = self._reached
        with self._connecting:
            if (patient, parts) not in self._clients:
                self._account = self._account or find_account(self.url)
                self._clients[patient, parts] = self._new_client(self._account, patient, parts)
            return self._clients[patient, parts]

    def _new_client(self, account: Account, patient: bool, parts: bool) -> Client:
        silence = timedelta(seconds=_silence_seconds() * (_PART_PATIENCE if parts else 1))
        return Client(
            self._bucket,
            prefix=self._prefix or None,
            # Files are deleted one at a time anyway, and not every service has the bulk call.
            config={**account.config, "disable_bulk_delete": True},
            credential_provider=account.credentials,
            client_options={
                # Plain HTTP is used only for an endpoint that says http://.
                "allow_http": True,
                "read_timeout": silence,
                "timeout": max(timedelta(minutes=5), silence),
            },
            retry_config={
                "max_retries": 100 if patient else 4,
                "backoff": {"max_backoff": timedelta(seconds=3)},
                # Longer than the silence, or a request that stalls would never be sent again.
                "retry_timeout": max(timedelta(seconds=_RETRY_SECONDS), silence * 1.25),
            },
        )

    @contextmanager
    def client(self, verb: str, name: str, *, parts: bool = False) -> Iterator[Client]:
        """Yield a client, and turn its errors into tensorkeep's. `parts` is for uploads."""
        _check_process(self.url)
        try:
            yield self._connect(parts)
            self._reached = True
        except (BaseError, OSError, ValueError) as error:
            where, cause = f"{self.url}/{name}", _cause(error)
            if verb == "read":
                if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in cause:
                    raise MissingFileError(f"{where} is missing") from None
                if isinstance(error, GenericError) and "416 Range Not Satisfiable" in str(error):
                    raise CorruptError(f"{where} is cut short") from None
            advice = (
                "On a slow link, raise $TENSORKEEP_S3_TIMEOUT_SECONDS"
                if self._reached and _timed_out(error)
                else "Check that the bucket exists, and $AWS_ENDPOINT_URL, $AWS_REGION and the "
                "credentials, or $AWS_PROFILE"
            )
            raise UnavailableError(
                f"Cannot {verb} {where}: {cause}. {advice}; then try again."
            ) from None

    def create(self, name: str) -> "_S3Upload":
        return _S3Upload(self, name)

    def put(self, name: str, data: bytes) -> None:
        with self.client("write", name) as client:
            client.put(name, data, use_multipart=False)

    def open(self, name: str) -> "_S3Download":
        return _S3Download(self, name)

    def get(self, name: str) -> bytes:
        with self.client("read", name) as client:
            return client.get(name).bytes().to_bytes()

    def size(self, name: str) -> int | None:
        with suppress(MissingFileError), self.client("read", name) as client:
            return client.head(name)["size"]
        return None

    def list(self, prefix: str) -> Iterator[tuple[str, int]]:
        last = None
        with self.client("list", prefix) as client:
            deadline = time.monotonic() + _RETRY_SECONDS
            while True:
                with _again_after_timeout(deadline):
                    for page in client.list(prefix or None, offset=last, chunk_size=1000):
                        for each in page:
                            last = each["path"]
                            yield last, each["size"]
                    return

    def delete(self, name: str) -> None:
        with self.client("delete", name) as client, suppress(FileNotFoundError):
            deadline = time.monotonic() + _RETRY_SECONDS
            while True:
                with _again_after_timeout(deadline):
                    client.delete(name)
                    return


class _S3Upload:
    """One request if it is smaller than a part; else a multipart upload."""

    def __init__(self, store: S3Store, name: str) -> None:
        self._store, self._name = store, name
        with store.client("write", name, parts=True) as client:
            self._file: WritableFile | None = obstore.open_writer(
                client, name, buffer_size=PART, max_concurrency=_PARTS_AT_ONCE
            )

    def write(self, data: bytes | memoryview) -> None:
        assert self._file
        with self._store.client("write", self._name):
            # A copy: the part may be sent, or sent again, after this has returned.
            self._file.write(bytes(data))

    def finish(self) -> None:
        assert self._file
        with self._store.client("write", self._name):
            self._file.close()
        self._file = None

    def abort(self) -> None:
        # Unclosed, it never becomes an object. The bucket's lifecycle rule removes its parts.
        self._file = None


class _S3Download:
    def __init__(self, store: S3Store, name: str) -> None:
        self._store, self._name = store, name

    def read_into(self, offset: int, into: memoryview) -> None:
        if not into:
            return
        with self._store.client("read", self._name) as client:
            data = memoryview(client.get_range(self._name, start=offset, length=len(into)))
        if len(data) != len(into):
            raise CorruptError(f"{self._store.url}/{self._name} is cut short")
        into[:] = data

    def close(self) -> None:
        pass
