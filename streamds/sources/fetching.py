"""The bytes of listed files, checked to be of the files as they were listed."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest

import xxhash

from streamds.errors import StreamdsError
from streamds.ingest.files import SourceFile
from streamds.storage import Damaged, Missing, Range, Store

_ADVICE = "Put it back, or open the data again."
# States depend on these. Remote files get only the first sample, since each piece is a request.
_SAMPLE_PIECE_BYTES = 256 << 10
_SAMPLE_PIECES = (16, 128)


class FileSet:
    """Some files of one store, by number. ``is_pinned`` says that they cannot change, as at a commit of the Hub."""

    def __init__(self, store: Store, files: Sequence[SourceFile], names: Sequence[str], is_pinned: bool) -> None:
        self.store, self.files, self._names, self._is_pinned = store, files, names, is_pinned

    def fetch(self, extents: Sequence[tuple[int, int, int]]) -> Iterator[memoryview]:
        """The bytes of each (file, start, stop). From a remote store they are fetched together, from now on."""
        ranges = []
        for file, start, stop in extents:
            name, listed = self._names[file], self.files[file]
            # A stamp may be a mere time, which other files share, and which an edit may keep.
            ranges.append(Range(name, start, stop, key=listed.stamp and (name, listed.size, listed.stamp, start)))
        return self._checked([file for file, _, _ in extents], self.store.read_ranges(ranges))

    def hash_samples(self) -> list[str]:
        """Hashes of ever larger samples, by which a state tells an edit of the same size from a mere copy."""
        hashes = []
        with suppress(StreamdsError):  # A checkpoint must still be saved after a file has failed.
            for count in _SAMPLE_PIECES if self.store.is_local else _SAMPLE_PIECES[:1]:
                digest = xxhash.xxh3_64()
                for piece in self.fetch(list(_spread([file.size for file in self.files], count))):
                    digest.update(piece)
                hashes.append(digest.hexdigest())
        return hashes

    def check(self, number: int, surely: bool = False) -> None:
        """Refuse a file that is no longer as it was listed. Unless ``surely``, only if it takes no request to tell."""
        if self._is_pinned:
            return
        file, name = self.files[number], self._names[number]
        try:
            size, stamp = self.store.last_seen(name) or (self.store.info(name).size if surely else file.size, "")
        except Missing:
            raise self._gone(number) from None
        if size != file.size:
            raise self.changed(number, f"it had {file.size:,} bytes, and now has {size:,}")
        if file.stamp and stamp not in file.stamp:
            raise self.changed(number, "it was written again")

    def changed(self, number: int, how: str) -> StreamdsError:
        return Damaged(f"{self.files[number].url} has changed since it was opened: {how}. {_ADVICE}")

    def _gone(self, number: int) -> StreamdsError:
        return Missing(f"{self.files[number].url} has vanished since it was opened. {_ADVICE}")

    def _checked(self, files: list[int], pieces: Iterator[memoryview]) -> Iterator[memoryview]:
        for file, following in zip_longest(files, files[1:]):
            try:
                piece = next(pieces)
            except Missing:
                raise self._gone(file) from None
            except Damaged:
                self.check(file, surely=True)
                raise self.changed(file, "it is cut short") from None
            if file != following:
                self.check(file)
            yield piece


def _spread(sizes: list[int], count: int) -> Iterator[tuple[int, int, int]]:
    """About ``count`` pieces as (file, start, stop). Each file's end is among them, where gzip has its checksum."""
    files = [file for file in range(0, len(sizes), -(-len(sizes) // count)) if sizes[file]]
    total = sum(sizes[file] for file in files)
    for file in files:
        size = sizes[file]
        step = max(size // -(-count * size // total), _SAMPLE_PIECE_BYTES)
        yield from ((file, max(stop - _SAMPLE_PIECE_BYTES, 0), stop) for stop in range(size, 0, -step)[::-1])
