"""A tokenizer as plain data: all that decides its ids, and nothing that depends on where it came from."""

import dataclasses
import json
from typing import NamedTuple

import tokenizers
import xxhash

from streamds.concurrency.forking import cached_property
from streamds.errors import StreamdsError

STAND_INS = (2**31, 2**31 + 1)  # For sequences 0 and 1: ids that no vocabulary reaches.


class Slot(NamedTuple):
    """One place in a model's input: the tokens of sequence 0 or 1, or else one special id."""

    sequence: int | None
    id: int | None
    type_id: int


class Layouts(NamedTuple):
    """Where special ids stand around one text, and around two. BERT's pair is [CLS] 0 [SEP] 1 [SEP]."""

    single: tuple[Slot, ...]
    pair: tuple[Slot, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """All that a process needs to rebuild a tokenizer. It is what a ``Tokenizer`` pickles."""

    # The text of a tokenizer.json, or the pickle of what makes a ``PythonReference`` from the two options below.
    source: str | bytes = dataclasses.field(repr=False)
    split_special_tokens: bool
    special_tokens: dict[str, str]
    chat_template: str | dict[str, str] | None
    uses_type_ids: bool
    layouts: Layouts
    target_layouts: Layouts | str  # A string is the reason why this tokenizer cannot encode targets.
    # A pickle differs from one process to the next, so the fingerprint uses this hash of what it holds.
    summary: str | None = dataclasses.field(default=None, repr=False)
    for_targets: bool = False  # Only a tokenizer written in Python can have a second model for targets.
    is_makers: bool = False  # It is a maker's own or a function, and so has no form for pairs or chats.
    repository: str | None = None  # The hub's, which may hold more chat templates. It is no part of the fingerprint.
    # Where its config pads and cuts. The stages record these, so they are no part of the fingerprint either.
    padding_side: str = "right"
    truncation_side: str = "right"
    # The model in ``source``, if loading has built one that no user holds. It saves building another.
    model: tokenizers.models.Model | None = dataclasses.field(default=None, repr=False)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"model": None}  # A pickled model would lose the last bit of its scores.

    @cached_property
    def encoding_key(self) -> str:
        """Equal for definitions that turn every text into the same ids, before special ids are laid around them."""
        digest = xxhash.xxh3_128(self.source.encode() if isinstance(self.source, str) else self.source)
        digest.update(bytes([self.split_special_tokens, self.for_targets]))
        return digest.hexdigest()

    @cached_property
    def fingerprint(self) -> str:
        """Names the tokenizer in a loader's state. Any change to what is hashed makes saved states unusable."""
        targets = None if isinstance(self.target_layouts, str) else self.target_layouts
        contents = [self.summary, self.split_special_tokens] if self.summary else self.encoding_key
        facts = [contents, self.special_tokens, self.chat_template, self.uses_type_ids, self.layouts, targets]
        return xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True).encode())


def pickled(make: object, name: str) -> bytes:
    import cloudpickle

    try:
        return cloudpickle.dumps(make)
    except Exception as error:
        raise StreamdsError(
            f"{name} cannot be copied to workers ({error}). Call it yourself in map_batches."
        ) from error


def layouts_of(post_processor: tokenizers.processors.PostProcessor | None) -> Layouts:
    """Read any post-processor by running it on two stand-in tokens."""
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip("ab", STAND_INS, strict=True)), unk_token="a"))
    if post_processor is not None:
        model.post_processor = post_processor
    single, pair = model.encode("a"), model.encode("a", "b")
    return Layouts(slots_of(single.ids, single.type_ids), slots_of(pair.ids, pair.type_ids))


def slots_of(ids: list[int], type_ids: list[int]) -> tuple[Slot, ...]:
    return tuple(
        Slot(STAND_INS.index(id), None, type_id) if id in STAND_INS else Slot(None, id, type_id)
        for id, type_id in zip(ids, type_ids, strict=True)
    )
