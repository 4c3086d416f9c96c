"""The bytes of listed files, checked to be of the files as they were listed."""

from collections.abc import Collection, Iterator, Sequence
from itertools import zip_longest

from streamds.errors import StreamdsError
from streamds.ingest.files import SourceFile
from streamds.storage import Damaged, Missing, Range, Store
from streamds.storage.extents import Files


class FileSet(Files):
    """Some files of one store, by number. ``is_pinned`` says that they cannot change, as at a commit of the Hub."""

    def __init__(self, store: Store, files: Sequence[SourceFile], names: Sequence[str], is_pinned: bool) -> None:
        self.store, self.files, self._names, self._is_pinned = store, files, names, is_pinned

    def fetch(self, extents: Collection[tuple[int, int, int]]) -> Iterator[memoryview]:
        ranges = [
            Range(
                self._names[file],
                start,
                stop,
                key=self.files[file].stamp and f"{self.files[file].stamp} {start} {stop}",
            )
            for file, start, stop in extents
        ]
        return self._checked([file for file, _, _ in extents], self.store.read_ranges(ranges))

    def limit(self, file: int, stop: int) -> int:
        return self.files[file].size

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
        return Damaged(
            f"{self.files[number].url} has changed since it was opened: {how}. Put it back, or open the data again."
        )

    def _gone(self, number: int) -> StreamdsError:
        return Missing(
            f"{self.files[number].url} has vanished since it was opened. Put it back, or open the data again."
        )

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
