"""Files of token ids as a split. Opening them reads their headers and a few entries of each index, and no more."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa

from streamds.columns.file_map import FileMap, FileRows
from streamds.columns.ragged import offsets_of
from streamds.concurrency.ordered import in_threads
from streamds.errors import StreamdsError
from streamds.format import IDENTITY, BlockTable, identities
from streamds.ingest.data_files import DataFiles
from streamds.ingest.files import SourceFile, suffix_of
from streamds.ingest.finding import FoundFiles, NoFiles, find_files
from streamds.ingest.readers.base import Unit
from streamds.ingest.readers.formats import TOKEN_SUFFIXES
from streamds.ingest.readers.layouts import some
from streamds.ingest.splits import ALL, DEFAULT_SPLIT, assign_splits
from streamds.sources.interface import Arrays, CountedReader, Run
from streamds.sources.listing import ListedSplit
from streamds.sources.opening import Opening
from streamds.sources.token_files import Flat, Indexed, TokenOptions, part_sizes, read_flat, read_index
from streamds.storage import redact

# These are part of the order. Rows are cut into blocks by their mean size in a shard, since their own sizes would take
# the whole index. So that the mean holds where books lie beside short texts, large files are cut into several shards.
_SHARDS, _SMALLEST_SHARD = 256, 16 << 20
_BLOCK_BYTES, _BLOCK_ROWS, _MOST_BLOCKS = 256 << 10, 8192, 16384
_ROW_BYTES = 24  # What a row takes beside its ids. Where documents are short, that is most of a window's memory.

_THREADS = 32
_MEGATRON_CACHE = re.compile(r".*_(index|idx)\.npy")  # The orders of samples that Megatron saves beside its tokens.


def find_tokens(opening: Opening, options: TokenOptions) -> DataFiles:
    """A unit is a flat file, or a ``.bin`` and its ``.idx``. Either of a pair stands for both, as does their prefix."""

    def find(url: str) -> FoundFiles:
        return find_files([url], lambda _: opening.storage_options, retry=opening.retry)

    try:
        found = find(opening.url)
    except NoFiles as error:
        try:
            found = find(f"{opening.url}.idx")
        except NoFiles:
            raise error from None
    files = {file.name: file for file in found.files}
    names = [name for name in files if suffix_of(name) in TOKEN_SUFFIXES and not _MEGATRON_CACHE.fullmatch(name)]
    if found.named or not (names or found.is_folder):
        names = list(files)
    if not names:
        raise StreamdsError(f"There is no .idx, .bin or .npy among {some(file.url for file in found.files)}.")

    def beside(file: SourceFile, suffix: str) -> SourceFile | None:
        name = file.name[:-4] + suffix
        if name in files or found.is_folder or (suffix == ".idx" and options.length):
            return files.get(name)
        with suppress(NoFiles):
            return replace(find(re.sub(r"\.(bin|idx)(?=\?|$)", suffix, file.location)).files[0], name=name)
        return None

    def unit_of(name: str) -> Unit:
        file = files[name]
        if name.endswith(".idx"):
            if (data := beside(file, ".bin")) is None:
                raise StreamdsError(f"{file.url} has no .bin of the same name beside it, which would hold its tokens.")
            return Unit(data.name, "tokens", (data, file))
        index = beside(file, ".idx") if name.endswith(".bin") else None
        return Unit(name, "tokens", (file, index) if index else (file,))

    units = {unit.name: unit for unit in in_threads(unit_of, names, _THREADS)}
    splits = assign_splits(list(units))
    if found.named or opening.split == ALL:
        splits = dict.fromkeys(units, opening.split)
    elif opening.split is None and None in splits.values() and {*splits.values()} - {None, DEFAULT_SPLIT}:
        raise StreamdsError(
            f"Only some of the files in {redact(found.url)} name a split: {some(filter(splits.get, splits))}. Pass "
            'split="train" to take the others and those of training, or split="all" to take every file.'
        )
    listed = [replace(unit, split=splits[name] or DEFAULT_SPLIT) for name, unit in units.items()]
    passed = files.keys() - {file.name for unit in listed for file in unit.files}
    notes = [f"Passed over: {some(sorted(passed))}"] if passed else []
    return DataFiles(listed, found.url, found.commit, notes)


class TokenSplit(ListedSplit, CountedReader):
    """One column of ``input_ids``, in the type that they are stored in. A shard is a range of one file's rows."""

    has_ends = True

    def __init__(self, opening: Opening, data: DataFiles, split: str, options: TokenOptions) -> None:
        super().__init__(opening, data, split)
        files, self.is_local, self.label_names = self._files, self._files.store.is_local, {}
        firsts = offsets_of(np.array([len(unit.files) for unit in self._units])).tolist()
        shard_size = max(self.stored_size // _SHARDS, _SMALLEST_SHARD)

        def look_into(numbers: tuple[int, int]) -> tuple[Flat | Indexed, list[tuple[range, int]]]:
            file, last = numbers[0], numbers[1] - 1
            layout = read_flat(files, file, options) if file == last else read_index(files, file, last, options)
            parts = min(layout.rows, -(-files.files[file].size // shard_size) or 1)
            return layout, part_sizes(layout, files, parts) if parts else []

        found = list(in_threads(look_into, list(pairwise(firsts)), _THREADS))
        if (options.length or options.offset) and all(isinstance(layout, Indexed) for layout, _ in found):
            raise StreamdsError(
                f"length= and offset= are for flat files, but the index of {self.url} gives a row for each document. "
                "Leave them out, and make rows of one length with pack."
            )
        self._shards = [(layout, rows) for layout, parts in found for rows, _ in parts]
        self.shard_rows = np.array([len(rows) for _, rows in self._shards], np.int64)
        self.shard_sizes = np.array([size for _, parts in found for _, size in parts], np.int64)
        self.shard_sizes += _ROW_BYTES * self.shard_rows
        blocks = np.maximum(-(-self.shard_sizes // _BLOCK_BYTES), -(-self.shard_rows // _BLOCK_ROWS))
        self._block_rows = -(-self.shard_rows // np.minimum(blocks, _MOST_BLOCKS))
        self.shard_blocks = -(-self.shard_rows // self._block_rows)
        starts = offsets_of(np.array([layout.rows for layout, _ in found])).tolist()
        self.num_rows = starts[-1]
        for is_flat, files_alike in groupby(range(len(found)), lambda number: isinstance(found[number][0], Flat)):
            numbers = list(files_alike)
            self.running += (range(starts[numbers[0]], starts[numbers[-1] + 1]),) if is_flat else ()
        self.file_map = FileMap(
            [FileRows(start, unit.files[0].url, "row") for start, unit in zip(starts, self._units, strict=False)]
        )
        self._dtype = np.result_type(*{layout.dtype.name for layout, _ in found})
        self.schema = pa.schema({"input_ids": pa.list_(pa.from_numpy_dtype(self._dtype))})
        self.column_sizes = {"input_ids": int(self.shard_sizes.sum())}
        cuts = [(each.start, each.length) if isinstance(each, Flat) else each.rows for each, _ in found]
        self._name_contents([data.commit, cuts, [each.dtype.str for each, _ in found], self.shard_sizes.tolist()])

    @property
    def file_count(self) -> int:
        return len(self._files.files)

    def block_tables(self, shards: Sequence[int]) -> list[BlockTable]:
        tables = []
        for shard in shards:
            total, size = self.shard_rows[shard], self.shard_sizes[shard]
            rows = np.diff(np.arange(0, total, self._block_rows[shard]), append=total)
            tables.append(BlockTable(rows, rows * (size // total)))
        return tables

    def read(self, runs: Sequence[Run], columns: Sequence[str]) -> Iterator[Arrays]:
        self.column_types(columns)
        by_file = [list(own) for _, own in groupby(runs, lambda run: self._shards[run.shard][0].file)]
        # Finding a document takes two requests in turn, so a remote store is asked about several files at once.
        located = map(self._locate, by_file) if self.is_local else in_threads(self._locate, by_file, _THREADS)
        blocks = [block for own in located for block in own]
        pieces = self._files.fetch([(layout.file, int(at[0]), int(at[-1])) for layout, _, at in blocks])
        for (layout, first, bounds), piece in zip(blocks, pieces, strict=True):
            ids = np.frombuffer(piece, layout.dtype).astype(self._dtype, copy=False)
            offsets = ((bounds - bounds[0]) // layout.dtype.itemsize).astype(np.int32)
            arrays: Arrays = {"input_ids": pa.ListArray.from_arrays(pa.array(offsets), pa.array(ids))}
            if IDENTITY in columns:
                arrays[IDENTITY] = pa.array(identities(self._files.files[layout.file].name, first, len(offsets) - 1))
            yield {name: arrays[name] for name in columns}

    def _locate(self, runs: Sequence[Run]) -> list[tuple[Flat | Indexed, int, np.ndarray]]:
        """For each block of some runs in one file: the file's layout, the block's first row, and its rows' bounds."""
        layout, steps = self._shards[runs[0].shard][0], [int(self._block_rows[run.shard]) for run in runs]
        ranges = [
            self._shards[run.shard][1][run.first * step : run.stop * step]
            for run, step in zip(runs, steps, strict=True)
        ]
        return [
            (layout, rows[at], bounds[at : at + step + 1])
            for rows, step, bounds in zip(ranges, steps, layout.bounds(self._files, ranges), strict=True)
            for at in range(0, len(rows), step)
        ]
