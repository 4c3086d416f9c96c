"""``decode``: the bytes of images to PIL images, and those of sounds to arrays."""

import importlib
import io
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from streamds.arguments import column_names, whole_number
from streamds.columns import arrays as cols
from streamds.columns.arrays import ABSENT, Column
from streamds.columns.paths import shown
from streamds.columns.span import Span
from streamds.errors import StreamdsError, needs_extra
from streamds.recipe.counters import Counters
from streamds.recipe.stage import RowStage, Wanted
from streamds.recipe.traits import Traits

if TYPE_CHECKING:
    from PIL.Image import Image

RATE = _RATE = "_sampling_rate"  # After a column's name.
CHOSEN_RATE = "\0sampling rate"


class Decode(RowStage):
    """Tells images from sounds by their contents, so a column's name and source make no difference."""

    verb = "decode"
    inflates = True
    records = ("columns", "mode", "sampling_rate", "mono")

    def __init__(self, columns: object, mode: str | None, sampling_rate: int | None, mono: bool) -> None:
        if mode is not None and mode not in _library("PIL.Image").MODES:
            raise StreamdsError(f'mode must be one of Pillow\'s, such as "RGB" or "L", not {mode!r}.')
        self.sampling_rate = None if sampling_rate is None else whole_number("sampling_rate", sampling_rate, 1)
        self.columns, self.mode, self.mono = column_names(self.verb, columns), mode, bool(mono)

    def traits(self, before: Traits) -> Traits:
        before.require(self.columns, self.verb)
        return replace(before.adding(self.columns), complete=before.complete and self.sampling_rate is not None)

    def origin_of(self, name: str) -> str | None:
        return None if name.removesuffix(_RATE) in self.columns else name

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted.union(name for name in self.columns if name + _RATE in wanted)

    def apply(self, span: Span, wanted: Wanted, counters: Counters) -> Span:
        made: dict[str, Column] = {}
        for name in self.columns:
            if wanted is not None and wanted.isdisjoint([name, name + _RATE]):
                continue
            values, rates = [], []
            for row, value in enumerate(cols.to_values(span.column(name, self.verb))):
                try:
                    decoded, rate = self._decoded(value)
                except (OSError, ValueError, SyntaxError, RuntimeError) as error:  # What the two libraries raise.
                    raise StreamdsError(f"decode cannot read {name!r} of {span.locate(row)}: {error}") from error
                values.append(decoded)
                rates.append(rate)
            made[name] = cols.object_column(values)
            if self.sampling_rate is None and any(rate is not ABSENT for rate in rates):
                made[name + _RATE] = cols.from_values(rates)
        return span.with_columns(made)

    def _decoded(self, value: object) -> tuple[object, object]:
        """The value decoded and, if it is a sound, its samples a second. Otherwise ABSENT."""
        if value is None:
            return None, ABSENT
        if isinstance(value, list):
            decoded = [self._decoded(each) for each in value]
            rates = [rate for _, rate in decoded]
            return [each for each, _ in decoded], ABSENT if all(rate is ABSENT for rate in rates) else rates
        data = encoded_bytes(value)
        if data is None and isinstance(value, Mapping) and isinstance(value.get("path"), str):
            data = Path(value["path"]).read_bytes()  # Hugging Face leaves out the bytes of local files.
        if data is None:
            raise ValueError(f"it is {shown(value)}, and not a file's bytes or a record of bytes and path.")
        if (image := open_image(data)) is None:
            return self._sound(data)
        image = _library("PIL.ImageOps").exif_transpose(image)  # It also reads the pixels, so damage shows here.
        return image if self.mode in (None, image.mode) else image.convert(self.mode), ABSENT

    def _sound(self, data: bytes) -> tuple[np.ndarray, int]:
        soundfile = _library("soundfile")
        try:
            samples, rate = soundfile.read(io.BytesIO(data), dtype="float32")
        except soundfile.LibsndfileError as error:
            raise ValueError(f"it is no image, and no sound that libsndfile reads ({error.error_string})") from None
        if self.mono and samples.ndim == 2:
            samples = samples.mean(axis=1)
        if self.sampling_rate not in (None, rate):
            samples = _library("soxr").resample(samples, rate, self.sampling_rate)
        return samples, rate


def encoded_bytes(value: object) -> bytes | None:
    """The bytes of a file, whether they stand alone or in Hugging Face's record of ``bytes`` and ``path``."""
    data = value.get("bytes") if isinstance(value, Mapping) else value
    return data if isinstance(data, bytes) else None


def open_image(data: bytes) -> "Image | None":
    """The image, with only its header read, or None if Pillow knows no such format."""
    pillow = _library("PIL.Image")
    try:
        return pillow.open(io.BytesIO(data))
    except pillow.UnidentifiedImageError:
        return None
    except pillow.DecompressionBombError as error:
        raise ValueError(error) from None


def _library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise StreamdsError(needs_extra("decode", "media")) from error
