"""From a URL to an fsspec filesystem, with errors that say what to install."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from streamds.errors import StreamdsError, needs_extra
from streamds.storage.redaction import redact, scrub

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
    **dict.fromkeys(("http", "https"), "http"),
}
# Keeps filesystems alive. A fork empties fsspec's cache in the child, where their finalizers would then wait for an
# event loop that is not there.
_in_use: dict[int, "AbstractFileSystem"] = {}


def as_url(url: object, argument: str = "url") -> str:
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(text, str) or not text or "\0" in text:
        raise StreamdsError(f"Expected a path or a URL as {argument}, not {redact(repr(url))[:200]}.")
    return text


def as_options(storage_options: object) -> dict[str, Any]:
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise StreamdsError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    return dict(storage_options or {})


def scheme_of(url: str) -> str:
    """``"s3"``; ``""`` for a local path; ``"zip::s3"`` or the like for a chain of filesystems."""
    scheme, found, _ = url.partition("://")
    if found and "::" in url and "://" in url.partition("::")[2]:
        return "::".join(link.partition("://")[0] for link in url.split("::"))
    return scheme.lower() if found and "/" not in scheme else ""


def as_stored(url: str, storage_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The options with which a file that was uploaded with ``Content-Encoding: gzip`` is read as it is stored.

    Its size and its ranges are those of the stored bytes, and readers know gzip by its first bytes. aiohttp would
    decompress each range by itself.
    """
    options = as_options(storage_options)
    if scheme_of(url) in ("gs", "gcs"):
        options["session_kwargs"] = {"auto_decompress": False, **(options.get("session_kwargs") or {})}
    elif scheme_of(url) in ("http", "https") and options.keys() - {"headers"}:
        options["client_kwargs"] = {"auto_decompress": False, **(options.get("client_kwargs") or {})}
    return options


def filesystem(
    url: str | os.PathLike[str], storage_options: Mapping[str, object] | None = None
) -> tuple["AbstractFileSystem", str]:
    """The filesystem that serves ``url``, and the path on it. Do not keep it across a fork.

    >>> files, path = filesystem("memory://corpus/train.txt")
    """
    import fsspec

    url, options = as_url(url), as_options(storage_options)
    scheme = scheme_of(url)
    try:
        if not scheme:  # Options meant for a remote side must not reach this one, and "::" is just part of a name.
            return fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(url))
        files, path = fsspec.core.url_to_fs(url, **options)
        if files.async_impl and files.cachable and not options.get("skip_instance_cache"):
            _in_use[id(files)] = files
        return files, path
    except Exception as error:
        problem = scrub(str(error) or type(error).__name__, url, options)
        extra = _EXTRAS.get(scheme.rpartition("::")[2])
        if isinstance(error, ImportError) and extra:
            problem = needs_extra(f"{scheme}://", extra)
    # Raised out here, so that the original, which may quote credentials, is not chained to it.
    raise StreamdsError(f"Cannot use {redact(url)}: {problem}")
