"""Small pictures of the images in a row, for a preview in a notebook."""

import io
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from streamds.errors import StreamdsError
from streamds.stages.media.files import encoded_bytes, open_image

if TYPE_CHECKING:
    from PIL.Image import Image

_SIZE = (160, 160)
_MOST_OF_A_LIST = 8


def as_image(value: object) -> "Image | None":
    pillow = sys.modules.get("PIL.Image")  # No value is an image until Pillow has been imported.
    return value if pillow is not None and isinstance(value, pillow.Image) else None


def thumbnails(values: Mapping[str, object]) -> Iterator[tuple[str, bytes]]:
    """The name and a PNG file for each image among the values, decoded or not."""
    for name, value in values.items():
        for each in value[:_MOST_OF_A_LIST] if isinstance(value, list) else [value]:
            if (png := _thumbnail(each)) is not None:
                yield name, png


def _thumbnail(value: object) -> bytes | None:
    try:
        data = encoded_bytes(value)
        image = as_image(value) if data is None else open_image(data)
        if image is None:
            return None
        small, file = image.convert("RGBA"), io.BytesIO()
    except (StreamdsError, OSError, ValueError, SyntaxError):  # Pillow is absent, or the image is damaged.
        return None  # The preview still describes the value in words.
    small.thumbnail(_SIZE)
    small.save(file, "PNG")
    return file.getvalue()
