"""Pickles that hold no credentials, since a pickle may end up in a checkpoint that is then published.

Only one on its way to a worker keeps them. Any other has a random name in their place, by which the process that made
it finds them again. Elsewhere it loads without them, and its stores use those of the environment.
"""

import io
import os
import pickle
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle

from streamds.errors import notice
from streamds.storage.redaction import SECRET_NAME, redact, url_secrets
from streamds.storage.store import Store

# The modules that pickle things for other processes of the same job.
_SENDERS = {
    "joblib.externals.loky.backend.reduction",
    "multiprocess.reduction",
    "multiprocessing.reduction",
    "ray._common.serialization",
    "ray._private.serialization",
    "streamds.concurrency.messages",
}
_NO_SECRETS = (None, True, False, "anon", "cloud", "google_default")  # As a token, these only say where to look.
_withheld: dict[bytes, object] = {}


def dumps(value: object) -> bytes:
    """By cloudpickle, so that lambdas and a notebook's functions survive plain pickle too."""
    finder = _Finder(whole := io.BytesIO())
    finder.dump(value)
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    if not (finder.options or finder.url_parts) or not _SENDERS.isdisjoint(callers):
        return whole.getvalue()
    _Withholder(clean := io.BytesIO(), finder).dump(value)
    return clean.getvalue()


def loads(data: bytes) -> Any:
    restorer = _Restorer(io.BytesIO(data))
    value = restorer.load()
    if restorer.lacks_some:
        notice("A stream was pickled without its credentials. If it needs them here, open its data again.")
    return value


class _Finder(cloudpickle.Pickler):
    """Notes the secrets of each store that it pickles, and of whatever else has ``storage_options``."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.options: set[tuple[str, int]] = set()  # The name of each secret option, and the id of its value.
        self.url_parts: set[str] = set()

    def reducer_override(self, value: object) -> Any:
        fields = getattr(value, "__dict__", {})
        if isinstance(value, Store):
            fields = {"url": value._url, "storage_options": value._options}
        if "storage_options" in fields:
            self.options.update(_secret_options(fields["storage_options"]))
            self.url_parts.update(part for part in url_secrets(str(fields.get("url"))) if "***" not in part)
        return super().reducer_override(value)


def _secret_options(options: object) -> Iterator[tuple[str, int]]:
    for name, value in options.items() if isinstance(options, Mapping) else ():
        has_login = isinstance(value, str) and redact(value) != value  # As a proxy's URL may.
        if has_login or (SECRET_NAME.search(str(name)) and value not in _NO_SECRETS):
            yield name, id(value)
        yield from _secret_options(value)


class _Withholder(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, found: _Finder) -> None:
        super().__init__(file)
        self._found = found

    def persistent_id(self, value: object) -> tuple[bytes, object] | None:
        """For options or a URL with a secret: their name in ``_withheld``, and what is left without it."""
        left = value
        if type(value) is dict and any((name, id(item)) in self._found.options for name, item in value.items()):
            left = {name: item for name, item in value.items() if (name, id(item)) not in self._found.options}
        elif type(value) is str and "://" in value and self._found.url_parts & {*url_secrets(value)}:
            left = redact(value)
        if left is value:
            return None
        _withheld[name := os.urandom(16)] = value
        return name, left


class _Restorer(pickle.Unpickler):
    lacks_some = False

    def persistent_load(self, saved: tuple[bytes, object]) -> object:
        self.lacks_some |= saved[0] not in _withheld
        return _withheld.get(*saved)
