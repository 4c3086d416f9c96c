"""A transformers processor, asked two things: what text stands for a picture or a sound, and what arrays.

All that differs between model families is learnt by calling it. The text follows from a picture's size or a sound's
length, so it is found without making the arrays. Those are made by one call for a whole batch, which also joins them.
"""

import contextlib
import copy
import json
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from streamds.errors import StreamdsError
from streamds.hashing import derive
from streamds.recipe.style import ATTENTION_MASK, INPUT_IDS
from streamds.stages.media import files

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import ProcessorMixin

_OFFSETS = "text_replacement_offsets"
_MOST_SIZES = 4096  # So many sizes' texts are remembered.
_PROBE_SIDE, _PROBE_SAMPLES, _OBLONG = 224, 16_000, (333, 150)
# A blank picture's pixels do not matter, so the processor is spared most of its work on them.
_HURRIED = {"resample": 0, "do_rescale": False, "do_normalize": False}
_GREY = _HURRIED | {"do_convert_rgb": False, "do_pad": False}  # Up to eight times as quick, if it is accepted.


class Medium(NamedTuple):
    """One picture or sound of a row."""

    kind: str  # "image" or "audio".
    value: object  # A file's bytes, a PIL image, or an array. An array of samples has the processor's rate.
    text: str  # What the processor writes for its placeholder.
    marks: int  # How many of the ids of that text are among ``Processor.marks``.
    message: int  # The number of the message that it belongs to.
    origin: str  # Words for its row, which a pack would not tell.


def is_processor(given: object) -> bool:
    return hasattr(given, "tokenizer") and not hasattr(given, "special_tokens_map")


class Processor:
    """A copy of the user's processor, as it was when ``tokenize`` was called."""

    def __init__(self, given: "ProcessorMixin") -> None:
        self.name, self._own = type(given).__name__, copy.deepcopy(given)
        own, tokenizer = self._own, self._own.tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self._extractor: Any = getattr(own, "audio_processor", getattr(own, "feature_extractor", None))
        makers = {"image": getattr(own, "image_processor", None), "audio": self._extractor}
        self.placeholders: dict[str, str] = {
            kind: str(token)
            for kind, maker in makers.items()
            if maker and (token := getattr(own, f"{kind}_token", None))
        }
        if not self.placeholders:
            raise self._unusable("it has no placeholder token for pictures or sounds")
        self.pattern = "(" + "|".join(map(re.escape, self.placeholders.values())) + ")"
        self.fingerprint = f"{derive(json.dumps(own.to_dict(), sort_keys=True, default=str)):016x}"
        self._texts: dict[tuple[str, object], tuple[str, int]] = {}
        self.marks: list[int] = []  # The special ids that stand for media. A row that lacks one has been cut.
        self.arrays: set[str] = set()  # The names of the arrays that it makes of media.
        # Its other outputs that have a value for each token, such as mm_token_type_ids: by id, each value but 0.
        self.per_token: dict[str, dict[int, int]] = {}
        for kind in self.placeholders:
            try:
                self._probe(kind)
            except (ValueError, LookupError, TypeError, NotImplementedError) as error:
                raise self._unusable(f"it fails on a trial {kind} ({type(error).__name__}: {error})") from error
        self._takes_grey = False
        with contextlib.suppress(Exception):  # Each processor fails in its own way on a picture with one channel.
            self._takes_grey = len({self._blank_text("image", _OBLONG, grey) for grey in (True, False)}) == 1

    def _unusable(self, reason: str) -> StreamdsError:
        return StreamdsError(
            f"tokenize cannot use {self.name}: {reason}. Call it in a function of your own, with "
            "decode(...).batch(size, collate=function)."
        )

    def _probe(self, kind: str) -> None:
        """Learn its outputs, and make sure that it does no more to a text than to write out the placeholder."""
        value = self._blank(kind, (_PROBE_SIDE, _PROBE_SIDE) if kind == "image" else _PROBE_SAMPLES)
        around, text = "This, {}, is a trial.", self._text(kind, value)
        made = self._call([around.format(self.placeholders[kind])], [[(kind, value)]], return_tensors="pt")
        ids = made[INPUT_IDS][0].tolist()
        if ids != self._ids(around.format(text)):
            raise self._unusable("it changes a text in more ways than by writing out its placeholders")
        added = self._own.tokenizer.added_tokens_decoder
        self.marks += {id for id in self._ids(text) if id in added and (added[id].special or added[id].content.strip())}
        for name, output in made.items():
            shape = tuple(getattr(output, "shape", ()))
            if shape[:2] != (1, len(ids)):
                self.arrays.add(name)
            elif len(shape) > 2:
                raise self._unusable(f"its {name!r} depends on the text and the media together")
            elif name not in (INPUT_IDS, ATTENTION_MASK):
                values = zip(ids, output[0].tolist(), strict=True)
                self.per_token.setdefault(name, {}).update((id, value) for id, value in values if value)

    def _ids(self, text: str) -> list[int]:
        return self._own.tokenizer([text], add_special_tokens=False, padding=True, verbose=False)[INPUT_IDS][0]

    def _call(self, texts: list[str], rows: Sequence[Sequence[tuple[str, object]]], **options: object) -> Any:
        """Every call pads, since a tokenizer whose settings change cannot be shared by threads."""
        images = [[value for kind, value in row if kind == "image"] for row in rows]
        if any(images):
            options["images"] = images
        if sounds := [value for row in rows for kind, value in row if kind == "audio"]:
            options |= {"audio": sounds, "sampling_rate": self.sampling_rate}
        return self._own(text=texts, add_special_tokens=False, padding=True, verbose=False, **options)

    def _text(self, kind: str, value: object, **options: object) -> str:
        options |= {"return_tensors": None, f"return_{_OFFSETS}": True}
        return self._call([self.placeholders[kind]], [[(kind, value)]], **options)[_OFFSETS][0][0]["replacement"]

    def _blank(self, kind: str, size: Any, mode: str = "RGB") -> object:
        return files.library("PIL.Image").new(mode, size) if kind == "image" else np.zeros(size, np.float32)

    def _blank_text(self, kind: str, size: Any, grey: bool) -> str:
        options = {} if kind == "audio" else _GREY if grey else _HURRIED
        return self._text(kind, self._blank(kind, size, "L" if grey else "RGB"), **options)

    def _text_by_size(self, kind: str, size: Any) -> tuple[str, int]:
        if (found := self._texts.get((kind, size))) is None:
            if len(self._texts) > _MOST_SIZES:
                self._texts.clear()
            text = self._blank_text(kind, size, self._takes_grey)
            found = self._texts[kind, size] = text, self.count_marks(self._ids(text))
        return found

    @property
    def sampling_rate(self) -> int:
        return self._extractor.sampling_rate

    def count_marks(self, ids: Iterable[int]) -> int:
        return int(np.isin(np.asarray(ids), self.marks).sum())

    def measure(self, kind: str, value: Any) -> tuple[str, int]:
        """The ``text`` and ``marks`` of a ``Medium`` that has this value."""
        if kind == "audio":
            length, most = len(self.decoded(kind, value)), getattr(self._extractor, "n_samples", None)
            # Some processors keep only the first window of a long sound, and others make several windows of it.
            if most and length > most and self._text_by_size(kind, 2 * most) == self._text_by_size(kind, most):
                seconds = length / self.sampling_rate, most / self.sampling_rate
                raise ValueError("it lasts {:.1f} s, and the processor would keep only {:g} s".format(*seconds))
            return self._text_by_size(kind, length)
        if hasattr(value, "ndim"):  # Only the processor knows which axes of an array it takes for the sides.
            text = self._text(kind, value)
            return text, self.count_marks(self._ids(text))
        return self._text_by_size(kind, files.upright_size(picture(value)) if isinstance(value, bytes) else value.size)

    def decoded(self, kind: str, value: Any) -> Any:
        if kind == "audio":
            return files.read_sound(value, True, self.sampling_rate)[0] if isinstance(value, bytes) else value
        return value if hasattr(value, "ndim") else rgb(value)

    def make(self, rows: Sequence[Sequence[Medium]]) -> dict[str, object]:
        """The arrays for the media of some rows, joined as one batch."""
        if not any(rows):
            return {}
        values = [[(each.kind, decode(each, self.decoded)) for each in row] for row in rows]
        texts = ["".join(self.placeholders[each.kind] for each in row) for row in rows]
        made = self._call(texts, values, return_tensors="pt")
        for row, ids in zip(rows, made[INPUT_IDS], strict=True):
            if row and self.count_marks(ids) != sum(each.marks for each in row):
                raise self._unusable(
                    f"the tokens that it gives the media of {row[0].origin} do not follow from their size"
                )
        others = (INPUT_IDS, ATTENTION_MASK, *self.per_token)
        return {
            name: each.numpy() if hasattr(each, "numpy") else each for name, each in made.items() if name not in others
        }

    def by_token(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """Its outputs that have a value for each of these ids."""
        made = {name: np.zeros(ids.shape, np.int64) for name in self.per_token}
        for name, values in self.per_token.items():
            for id, value in values.items():
                made[name][ids == id] = value
        return made

    def require_whole(self, media: Sequence[Medium], ids: Iterable[int], row: str, cause: str) -> None:
        """Raise unless the ids have the tokens of all the media, and of no others. ``cause`` says what to do."""
        found, needed = self.count_marks(ids), sum(each.marks for each in media)
        if found != needed:
            raise StreamdsError(
                f"The pictures or sounds of {row} take {needed} tokens, but its input_ids have {found} of that kind. "
                f"{cause}"
            )


def picture(data: bytes) -> "Image":
    """The image of a file, with only its header read."""
    if (image := files.open_image(data)) is None:
        raise ValueError(files.not_readable(data, "no image that Pillow reads"))
    return image


def rgb(value: "bytes | Image") -> "Image":
    return files.in_mode(files.upright(picture(value)) if isinstance(value, bytes) else value, "RGB")


def decode(medium: Medium, how: Any) -> Any:
    """``how(kind, value)``, with an error that names the row."""
    try:
        return how(medium.kind, medium.value)
    except files.FAULTS as error:
        raise StreamdsError(f"tokenize cannot read the {medium.kind} of {medium.origin}: {error}.") from error
