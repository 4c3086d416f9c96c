"""Keep images as bytes, decode and augment them in workers, and resume with the very same crops and flips.

    python docs/examples/augment_images.py [FOLDER]

FOLDER holds images, in one subfolder a class. Without it the script draws some. Needs the extra "media".
"""

import io
import json
import sys
import tempfile
from itertools import islice

import numpy as np
import torch
from PIL import Image

import streamds as sds

SIZE = 32


def drawn_images():
    generator = np.random.default_rng(0)
    for number in range(96):
        file = io.BytesIO()
        Image.fromarray(generator.integers(0, 256, (40 + number % 9, 48, 3), np.uint8)).save(file, "PNG")
        yield {"image": file.getvalue(), "label": number % 2}


def augment(row, rng):
    """``rng`` follows from the row and the epoch alone. Take every random choice from it."""
    image = row["image"]
    side = max(1, int(min(image.size) * rng.uniform(0.6, 1.0)))
    left, top = (int(rng.integers(length - side + 1)) for length in image.size)
    pixels = np.asarray(image.resize((SIZE, SIZE), box=(left, top, left + side, top + side)))
    return {"pixel_values": (pixels[:, ::-1] if rng.random() < 0.5 else pixels).transpose(2, 0, 1)}


def main(source):
    with tempfile.TemporaryDirectory() as folder:
        images = sds.convert(source, folder).decode("image", mode="RGB")
        stream = images.shuffle(seed=0).map(augment, with_rng=True).select(["pixel_values", "label"]).batch(8)
        expected = list(islice(sds.Loader(stream), 10))
        print({name: (tuple(value.shape), value.dtype) for name, value in expected[0].items()})

        stopped = sds.Loader(stream, num_workers=2)
        done = len(list(islice(stopped, len(expected) // 2)))
        checkpoint = json.dumps(stopped.state_dict())

        resumed = sds.Loader(stream, num_workers=1)
        resumed.load_state_dict(json.loads(checkpoint))
        for wanted, batch in zip(expected[done:], resumed, strict=False):
            assert torch.equal(batch["pixel_values"], wanted["pixel_values"])
        print(f"Resumed after batch {done} on another number of workers; every pixel is the same.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else drawn_images())
