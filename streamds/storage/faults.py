"""What can go wrong with a request, in the same terms for every kind of store."""

import enum
import errno
import socket
import ssl
from collections.abc import Iterator

from streamds.errors import StreamdsError


class Missing(StreamdsError):
    """A file is not there."""


class Denied(StreamdsError):
    """The store refused access. One that forbids listing also says so of files that are not there."""


class Damaged(StreamdsError):
    """A file is cut short or fails its check, however often it is read."""


class AlreadyExists(StreamdsError):
    """An exclusive write found its name taken."""


class Full(StreamdsError):
    """A write found no room."""


class Interrupted(StreamdsError):
    """A failure that is not the data's fault. The work of a conversion is kept for its next run."""


class Kind(enum.Enum):
    """What sort of fault it is, which decides how often the request is repeated and which error ends it."""

    TRANSIENT = enum.auto()  # Overload, a broken connection, a time-out.
    LIMITED = enum.auto()  # A rate limit that ends at a stated time. Waiting for it is outside the deadline.
    UNREACHABLE = enum.auto()  # Nothing answers at the address.
    MISSING = enum.auto()
    DENIED = enum.auto()
    DAMAGED = enum.auto()
    TAKEN = enum.auto()
    FULL = enum.auto()
    REJECTED = enum.auto()  # The server calls the request wrong.
    PERMANENT = enum.auto()  # Wrong on our side, so asking again cannot help.


class Fault(Exception):
    """One failed attempt. It never reaches the user: its cause may quote credentials."""

    def __init__(self, kind: Kind, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.kind, self.cause = kind, cause
        self.pause = pause  # Seconds for which the server asked to be left alone.


_STATUSES = {
    401: Kind.DENIED,
    403: Kind.DENIED,
    404: Kind.MISSING,
    408: Kind.TRANSIENT,
    409: Kind.TRANSIENT,  # S3's answer while another writer is creating the same name.
    410: Kind.MISSING,
    412: Kind.TAKEN,
    416: Kind.DAMAGED,
    429: Kind.TRANSIENT,
    501: Kind.PERMANENT,
    507: Kind.FULL,
}
# By name, since the libraries that define them are optional. The first one found among an error's causes decides.
_CLASSES = {
    "FileExistsError": Kind.TAKEN,
    "FileNotFoundError": Kind.MISSING,
    "NotADirectoryError": Kind.MISSING,
    "IsADirectoryError": Kind.MISSING,
    "PermissionError": Kind.DENIED,
    "NoCredentialsError": Kind.DENIED,
    "PartialCredentialsError": Kind.DENIED,
    "DefaultCredentialsError": Kind.DENIED,
    "ClientAuthenticationError": Kind.DENIED,
    "ProfileNotFound": Kind.PERMANENT,
    "ParamValidationError": Kind.PERMANENT,
    "OfflineModeIsEnabled": Kind.PERMANENT,
    "ConnectError": Kind.UNREACHABLE,  # httpx hides its cause.
}


def kind_of_status(status: int, words: str = "") -> Kind:
    if status == 400 and any(code in words for code in ("RequestTimeout", "IncompleteBody", "Mismatch", "BadDigest")):
        return Kind.TRANSIENT  # S3's ways to say that an upload was harmed on its way.
    return _STATUSES.get(status, Kind.TRANSIENT if status >= 500 else Kind.REJECTED)


def diagnose(error: BaseException) -> Fault:
    """The fault that any library's error amounts to."""
    if isinstance(error, Fault):
        return error
    chain = list(_chain(error))
    # Further lines quote the server's reply, which can echo a signature.
    words = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0].rstrip(": ")
    if isinstance(error, FileExistsError):
        return Fault(Kind.TAKEN, words)
    # Back ends wrap errors in misleading ones (fsspec reports a 503 as a missing file), so a status counts first.
    for link in chain:
        if status := _status(link):
            return Fault(kind_of_status(status, str(link)), f"HTTP {status}, {words}")
    for link in chain:
        if isinstance(link, OSError) and link.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return Fault(Kind.FULL, words)
        if isinstance(link, ssl.SSLCertVerificationError):
            return Fault(Kind.PERMANENT, words)
        if isinstance(link, ConnectionRefusedError | socket.gaierror):
            return Fault(Kind.UNREACHABLE, words)
        if isinstance(link, ConnectionError | TimeoutError):
            return Fault(Kind.TRANSIENT, words)
    names = {kind.__name__ for link in chain for kind in type(link).__mro__}
    if "NoCredentialsError" in names:
        words += '; a public bucket needs storage_options={"anon": True}'
    for name, kind in _CLASSES.items():
        if name in names:
            return Fault(kind, words)
    if str(error).startswith("Forbidden"):  # All that gcsfs tells of a 403.
        return Fault(Kind.DENIED, words)
    ours = TypeError | ValueError | LookupError | AttributeError | ImportError | NotImplementedError | MemoryError
    return Fault(Kind.PERMANENT if isinstance(error, ours | StreamdsError) else Kind.TRANSIENT, words)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        candidates = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:
        holders = ((error, "status"), (error, "status_code"), (response, "status_code"))
        candidates = [getattr(holder, name, None) for holder, name in holders] + [vars(error).get("code")]
    return next((status for status in candidates if isinstance(status, int) and 300 <= status < 600), None)
