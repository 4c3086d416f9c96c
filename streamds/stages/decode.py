"""``decode``: the bytes of images to PIL images, and those of sounds to arrays."""

import re
from dataclasses import replace

import pyarrow as pa

from streamds.arguments import column_names, whole_number
from streamds.columns import arrays as cols
from streamds.columns.arrays import ABSENT, Column
from streamds.columns.media import ANY_MEDIA
from streamds.columns.span import HIDDEN, Span
from streamds.errors import StreamdsError
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.traits import Traits
from streamds.stages.media import files
from streamds.storage.folder import Folder

RATE = "_sampling_rate"  # After a column's name.
CHOSEN_RATE = HIDDEN + "sampling rate"  # What ``sampling_rate=`` asked for, as a note for ``tokenize``.


class Decode(RowStage):
    """Tells images from sounds by their contents, so a column's name and source make no difference."""

    verb = "decode"
    inflates = True
    records = ("columns", "mode", "sampling_rate", "mono")

    def __init__(
        self, before: Traits, columns: object, mode: str | None, sampling_rate: int | None, mono: bool
    ) -> None:
        if mode is not None and mode not in files.library("PIL.Image").MODES:
            raise StreamdsError(f'mode must be one of Pillow\'s, such as "RGB" or "L", not {mode!r}.')
        self.sampling_rate = None if sampling_rate is None else whole_number("sampling_rate", sampling_rate, 1)
        self.columns, self.mode, self.mono = column_names(self.verb, columns), mode, bool(mono)
        self._folders = before.folders
        # A dataset's features may name a rate, to which Hugging Face resamples files that have another.
        found = {name: re.search(r'"sampling_rate": (\d+)', before.features.get(name, "")) for name in self.columns}
        self._own_rates = {name: int(rate[1]) for name, rate in found.items() if rate and sampling_rate is None}

    @property
    def revision(self) -> int:
        return int(self.mode is not None or bool(self._own_rates))

    def traits(self, before: Traits) -> Traits:
        before.require(self.columns, self.verb)
        return replace(before.adding(self.columns), complete=before.complete and self.sampling_rate is not None)

    def origin_of(self, name: str) -> str | None:
        return None if name.removesuffix(RATE) in self.columns else name

    def _made(self, wanted: Wanted) -> list[str]:
        return [
            name for name in self.columns if wanted is None or not wanted.isdisjoint([name, name + RATE, ANY_MEDIA])
        ]

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted.union(self._made(wanted))

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        made: dict[str, Column] = {}
        for name in self._made(wanted):
            values, rates, asked = [], [], self.sampling_rate or self._own_rates.get(name)
            for row, value in enumerate(cols.to_values(span.column(name, self.verb))):
                try:
                    decoded, rate = self._decoded(value, files.folder_of(span, row, self._folders), asked)
                except files.FAULTS as error:
                    raise StreamdsError(f"decode cannot read {name!r} of {span.locate(row)}: {error}.") from error
                values.append(decoded)
                rates.append(rate)
            made[name] = cols.object_column(values)
            if self.sampling_rate is not None:
                made[CHOSEN_RATE] = pa.repeat(self.sampling_rate, len(span))
            elif any(rate is not ABSENT for rate in rates):
                made[name + RATE] = cols.from_values(rates)
        return span.with_columns(made)

    def _decoded(self, value: object, folder: Folder | None, asked_rate: int | None) -> tuple[object, object]:
        """The value decoded and, if it is a sound, its samples a second. Otherwise ABSENT."""
        if value is None:
            return None, ABSENT
        if isinstance(value, list):
            decoded = [self._decoded(each, folder, asked_rate) for each in value]
            rates = [rate for _, rate in decoded]
            return [each for each, _ in decoded], ABSENT if all(rate is ABSENT for rate in rates) else rates
        data = files.file_bytes(value, folder)
        if (image := files.open_image(data)) is None:
            return files.read_sound(data, self.mono, asked_rate)
        image = files.upright(image).copy()  # A copy is a plain image, which holds no file and pickles as it is.
        return image if self.mode is None else files.in_mode(image, self.mode), ABSENT
