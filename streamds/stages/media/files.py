"""From a value in a row to a picture or a sound. What cannot be read raises one of ``FAULTS``, with the reason."""

import base64
import importlib
import io
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from streamds.columns.paths import shown
from streamds.columns.span import SOURCE, Span
from streamds.errors import StreamdsError, needs_extra
from streamds.storage.folder import Folder

if TYPE_CHECKING:
    from PIL.Image import Image

FAULTS = (OSError, ValueError, SyntaxError, RuntimeError, EOFError)  # What Pillow and libsndfile raise.
_ORIENTATION = 0x0112  # The EXIF tag, whose values from 5 on swap width and height.


def folder_of(span: Span, row: int, folders: Mapping[str, Folder]) -> Folder | None:
    """``folders`` are those of the rows' traits. A copy in memory is a new source, with the folder of its original."""
    source = span.sources[span.marks[row, SOURCE]]
    only = next(iter(folders.values())) if len(folders) == 1 else None
    return folders.get(source.url) or folders.get(source.fingerprint) or only


def encoded_bytes(value: object) -> bytes | None:
    """The bytes of a file, whether they stand alone or in Hugging Face's record of ``bytes`` and ``path``."""
    data = value.get("bytes") if isinstance(value, Mapping) else value
    return data if isinstance(data, bytes) else None


def file_bytes(value: object, folder: Folder | None) -> bytes:
    """Like ``encoded_bytes``, but the value may also be a path, a record with only a path, or a data URL."""
    if (data := encoded_bytes(value)) is not None:
        return data
    path = value.get("path") if isinstance(value, Mapping) else value
    if not isinstance(path, str):
        raise ValueError(f"it is {shown(value)}, and not a file's bytes, its path, or a record of the two")
    if path.startswith("data:") and ";base64," in path:
        return base64.b64decode(path.partition(",")[2])
    if folder is None:
        raise ValueError(f"it is the path {path!r}, and its folder is not known. Read it before datasets are joined")
    return folder.read(path)


def open_image(data: bytes) -> "Image | None":
    """The image, with only its header read, or None if Pillow knows no such format."""
    pillow = library("PIL.Image")
    try:
        image = pillow.open(io.BytesIO(data))
    except pillow.UnidentifiedImageError:
        return None
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
        raise ValueError(error) from None
    if (limit := pillow.MAX_IMAGE_PIXELS) and image.width * image.height > limit:  # Up to twice that, it only warns.
        raise ValueError(f"its {image.width} x {image.height} pixels are more than PIL.Image.MAX_IMAGE_PIXELS")
    return image


def upright(image: "Image") -> "Image":
    """It also reads the pixels, so damage shows here."""
    library("PIL.ImageOps").exif_transpose(image, in_place=True)
    return image


def upright_size(image: "Image") -> tuple[int, int]:
    """The width and height that ``upright`` will give. Of a JPEG, only the header is read."""
    if image.format not in ("JPEG", "MPO"):
        return upright(image).size
    return (image.height, image.width) if image.getexif().get(_ORIENTATION) in (5, 6, 7, 8) else image.size


def in_mode(image: "Image", mode: str) -> "Image":
    """Pillow's own conversion clips 16 bits to 8, and shows the colours that lie under transparent pixels."""
    pillow = library("PIL.Image")
    if image.mode.startswith("I") and not mode.startswith(("I", "F")):
        values = np.asarray(image)
        grey = np.rint(values.clip(0, 65535) / 257).astype(np.uint8)
        alpha = np.where(values == image.info.get("transparency", -1), 0, 255).astype(np.uint8)
        image = pillow.fromarray(np.dstack([grey, alpha]))
    if mode[-1] not in "Aa" and (image.mode[-1] in "Aa" or "transparency" in image.info):
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def read_sound(data: bytes, mono: bool, wanted_rate: int | None) -> tuple[np.ndarray, int]:
    """The samples as float32, and how many of them there are in a second."""
    soundfile = library("soundfile")
    try:
        samples, rate = soundfile.read(io.BytesIO(data), dtype="float32")
    except soundfile.LibsndfileError as error:
        raise ValueError(
            not_readable(data, f"no image, and no sound that libsndfile reads ({error.error_string})")
        ) from None
    if mono and samples.ndim == 2:
        samples = samples.mean(axis=1)
    return resampled(samples, rate, wanted_rate or rate), wanted_rate or rate


def resampled(samples: np.ndarray, rate: int, wanted_rate: int) -> np.ndarray:
    return samples if rate == wanted_rate else library("soxr").resample(samples, rate, wanted_rate)


def not_readable(data: bytes, reason: str) -> str:
    is_video = (data[4:8] == b"ftyp" and data[8:11] in (b"iso", b"mp4", b"qt ")) or data[:4] == b"\x1aE\xdf\xa3"
    return "it is a video container, and video is not supported" if is_video else f"it is {reason}"


def library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise StreamdsError(needs_extra("Reading pictures and sounds", "media")) from error
