"""Hashes of samples of files, by which a state tells an edit of the same size from a copy with other dates."""

from collections.abc import Iterator
from contextlib import suppress

import xxhash

from streamds.errors import StreamdsError
from streamds.sources.fetching import FileSet

# States depend on these. Remote files get only the first sample, since each piece is a request.
_PIECE = 256 << 10
_PIECES = (16, 128)


def hash_samples(files: FileSet) -> list[str]:
    """As many as can be read. A checkpoint must still be saved after a file has failed."""
    hashes = []
    with suppress(StreamdsError):
        for count in _PIECES if files.store.is_local else _PIECES[:1]:
            digest = xxhash.xxh3_64()
            for piece in files.fetch(list(_spread([file.size for file in files.files], count))):
                digest.update(piece)
            hashes.append(digest.hexdigest())
    return hashes


def _spread(sizes: list[int], count: int) -> Iterator[tuple[int, int, int]]:
    """About ``count`` pieces as (file, start, stop). Each file's end is among them, where gzip has its checksum."""
    files = [file for file in range(0, len(sizes), -(-len(sizes) // count)) if sizes[file]]
    total = sum(sizes[file] for file in files)
    for file in files:
        size = sizes[file]
        step = max(size // -(-count * size // total), _PIECE)
        yield from ((file, max(stop - _PIECE, 0), stop) for stop in range(size, 0, -step)[::-1])
