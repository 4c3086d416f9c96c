"""The runs that every release has recorded. A run may be spelled anew, but its meaning must stay.

Options have unusual values on purpose, since most of them are spelled out in a state.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import tokenizers

import streamds as sds

DATA = Path(__file__).parent / "data"
BERT, SMOLLM, T5 = "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
WORDS = ["the", "river", "carries", "unhurried", "boats", "past", "a", "café", "at", "dawn", "twice"]
TEMPLATE = (
    "{{ greeting }}{{ (tools or []) | length }}"
    "{% for turn in messages %}{{ '<s>' + turn.role + ': ' + turn.content + '</s>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant: ' }}{% endif %}"
)
TOOL = {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": {"type": "object"}}}


@dataclass(frozen=True)
class Run:
    """Every rank takes ``steps`` steps of the stream, over as many epochs as that needs, and then saves a state."""

    stream: Callable[[], sds.Stream]
    steps: int = 3
    ranks: int = 1
    options: dict = field(default_factory=dict)  # These go to the Loader.
    earlier: tuple = ()  # These streams run first, and each hands its place to the next with allow_changes=True.


@dataclass(frozen=True)
class TorchRun:
    """The stream goes through ``to_torch`` and a ``StatefulDataLoader``, which saves a state after three steps."""

    stream: Callable[[], sds.Stream]
    options: dict = field(default_factory=dict)  # These go to to_torch.
    workers: int = 0
    batch_size: int | None = None
    epoch: int = 0


def rows(**options):
    """There are 120 rows in several shards, of which version 1 has the first 90."""
    return sds.open(DATA, split="train", **options)


def numbers():
    return rows(columns=["n", "label"])


def few():
    """These are 13 rows in one block, which is read by number and not in windows."""
    return sds.open(DATA, split="few", columns=["n", "label"])


def tokens(column="text"):
    return rows().tokenize("bytes", column)


def answers():
    return rows().tokenize("bytes", target="answer", style="causal")


def chats(tokenizer="bytes", **options):
    return rows().tokenize(tokenizer, messages="chat", **options)


def sifted():
    return numbers().filter(lambda row: row["n"] % 3)


def copies():
    return numbers().flat_map(lambda row: [{"n": row["n"], "copy": copy} for copy in range(5)])


def pair_of(first=numbers, second=few, **options):
    return sds.mix({"first": first(), "second": second()}, **options)


def by_tokens(**options):
    return pair_of(tokens, lambda: tokens("answer"), by="tokens", **options)


def draw(rng):
    """NumPy promises the raw bits for a seed, but not what its distributions make of them."""
    return int(rng.bit_generator.random_raw()) % 100


def translator():
    """This tokenizer marks each text with its language, as mBART's does."""
    special = ["<pad>", "</s>", "<unk>", "en_XX", "fr_XX", "de_DE"]
    vocabulary = {word: number for number, word in enumerate(special + WORDS)}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made.add_special_tokens(special)
    made.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A </s> en_XX", pair="$A $B </s> en_XX", special_tokens=[("</s>", 1), ("en_XX", 3)]
    )
    return made


_KEEP = {"uneven": "keep"}

_ROWS = {
    "plain rows": Run(numbers),
    "older version": Run(lambda: rows(version=1, columns="n").shuffle(buffer=30).batch(4)),
    "select, drop, rename": Run(lambda: rows().select("label", "n", "text").drop("text").rename(n="id").batch(4)),
    "slices": Run(lambda: numbers().skip(7).take(90)[80:5:-3].batch(4)),
    "listed rows": Run(lambda: numbers()[[5, 99, 5, -1, 40, 17, 63]].batch(2)),
    "permute": Run(lambda: numbers().permute(5)[10:70].permute(-6).at_epoch(2).batch(4)),
    "two shuffles": Run(lambda: numbers().shuffle(buffer=25, seed=3).shuffle(buffer="9KiB", seed=4).batch(4)),
    "default shuffle": Run(lambda: numbers().shuffle().batch(4)),
    "functions": Run(
        lambda: (
            numbers()
            .map(lambda row: {"double": 2 * row["n"]})
            .map_batches(lambda group: {"rest": [n - group["n"][0] for n in group["n"]]}, size=7)
            .batch(4)
        )
    ),
    "functions that draw": Run(
        lambda: (
            numbers()
            .map(lambda row, rng: {"drawn": draw(rng)}, with_rng=True, seed=1)
            .filter(lambda row, rng: draw(rng) < 70, with_rng=True, seed=2)
            .flat_map(lambda row, rng: [row] * (draw(rng) % 4), with_rng=True, seed=3)
            .at_epoch(1)
            .batch(4)
        )
    ),
    "holdout": Run(lambda: numbers().holdout(0.25, seed=8)[0].holdout(0.5, seed=9)[1].batch(4)),
}

_TEXT = {
    "prompt": Run(
        lambda: (
            rows()
            .prompt(seed=6, ask=["{{ text }}?", "Say {{ label }}"], reply=lambda row: row["answer"])
            .select("ask", "reply")
            .batch(4)
        )
    ),
    "few-shot": Run(
        lambda: (
            rows()
            .prompt(
                shown="{% for e in examples %}{{ e.n }};{% endfor %}{{ text }}", examples=few()[2:], shots=3, seed=2
            )
            .tokenize("bytes", "shown", max_length=40)
            .batch(2)
        )
    ),
    "own examples": Run(lambda: numbers().prompt(shown="{{ examples[0].n }}", shots=1).batch(4)),
    "pair": Run(
        lambda: (
            rows()
            .tokenize("bytes", pair="answer", max_length=30, truncation="text", truncation_side={"text": "left"})
            .batch(2)
        )
    ),
    "no special tokens": Run(
        lambda: (
            rows()
            .prompt(marked="{{ text }}</s>")
            .tokenize("bytes", "marked", add_special_tokens=False, split_special_tokens=True, engine="reference")
            .batch(2)
        )
    ),
    "overlap": Run(lambda: rows().tokenize("bytes", max_length=12, overlap=3).batch(3)),
    "seq2seq": Run(
        lambda: (
            rows()
            .tokenize("bytes", target="answer", style="seq2seq", max_length=20, max_target_length=6, decoder_start_id=7)
            .batch(2)
        )
    ),
    "causal": Run(
        lambda: (
            rows().tokenize("bytes", target="answer", style="causal", max_length=24, truncation_side="left").batch(2)
        )
    ),
    "languages": Run(
        lambda: (
            rows()
            .tokenize(
                translator(),
                target="answer",
                style="seq2seq",
                source_language="de_DE",
                target_language="fr_XX",
                decoder_start_id=False,
            )
            .batch(2)
        )
    ),
    "word labels": Run(lambda: rows().tokenize("bytes", "words", word_labels="tags", label_all_tokens=True).batch(2)),
    "columns": Run(lambda: rows().tokenize("bytes", "text", columns=["answer"], max_length=9).batch(2)),
    "table": Run(
        lambda: (
            rows()
            .tokenize("bytes", columns={"lines.name": 5, "answer": 8}, truncation_side={"lines.name": "left"})
            .batch(2, table=["lines.price"], lines=3, length={"lines.name": 5}, too_long="truncate")
        )
    ),
    "chat": Run(lambda: chats().batch(2)),
    "chat, last turn": Run(lambda: chats(train_on="last", max_length=60, truncation_side="left").batch(2)),
    "chat, every turn": Run(lambda: chats(train_on="all", split_special_tokens=True).batch(2)),
    "chat to continue": Run(lambda: chats(add_generation_prompt=True).batch(2, side="left")),
    "chat template": Run(lambda: chats(chat_template=TEMPLATE, chat_options={"greeting": "Hi"}, tools=[TOOL]).batch(2)),
    "mask_tokens": Run(lambda: tokens().mask_tokens(0.4, mask=0.5, random=0.3, seed=5).batch(2)),
    "corrupt_spans": Run(
        lambda: tokens().pack(40).corrupt_spans(0.3, mean_span=2, seed=5, decoder_start_id=9).batch(2)
    ),
    "BERT": Run(lambda: rows().tokenize(BERT, pair="answer", max_length=12).mask_tokens().batch(2)),
    "SmolLM": Run(lambda: chats(SMOLLM).pack(160).batch(1)),
    "T5": Run(lambda: rows().tokenize(T5, target="answer", style="seq2seq").batch(2)),
}

_BATCHES = {
    "pack": Run(lambda: tokens().pack(17, end_id=10, isolate=True).batch(2)),
    "pack with boundaries": Run(lambda: answers().pack(17, whole=False, cu_seqlens=True).batch(2)),
    "pack whole": Run(lambda: tokens().pack(30, whole=True, too_long="truncate", window=15, cu_seqlens=True).batch(1)),
    "pack answers": Run(lambda: answers().pack(50, too_long="drop").batch(2)),
    "padding": Run(
        lambda: tokens().batch(
            3,
            keep=["score", "n"],
            pad_values={"input_ids": 1, "score": float("nan")},
            multiple_of=8,
            side="left",
            dtypes={"input_ids": "int32"},
        )
    ),
    "fixed length": Run(lambda: tokens().batch(7, length=16, too_long="truncate", drop_last=True)),
    "collate": Run(lambda: tokens().batch(3, keep="n", collate=lambda batch: {"n": [row["n"] for row in batch]})),
    "buckets": Run(lambda: tokens().batch(4, bucket=True)),
    "buckets by column": Run(lambda: rows(columns=["n", "tags"]).batch(3, bucket="tags", window=10), steps=5),
    "group_by": Run(lambda: pair_of().batch(3, group_by="task", window=20)),
    "token budget": Run(lambda: tokens().batch(max_tokens=150)),
    "token budget with size": Run(
        lambda: answers().shuffle(buffer=30).batch(3, max_tokens=120, bucket=True, window=16)
    ),
}

_MIXTURES = {
    "every row once": Run(lambda: pair_of().shuffle(buffer=30).batch(4)),
    "weights and caps": Run(lambda: pair_of(weights=[3, 1], until="first", cap={"first": 50}).batch(4)),
    "temperature": Run(lambda: pair_of(temperature=2.5, cap=40).shuffle(buffer=30).batch(4), steps=9),
    "nested": Run(
        lambda: sds.mix({"both": pair_of(weights=[1, 2]), "sifted": sifted(), "off": few()}, weights=[2, 1, 0]).batch(4)
    ),
    "by tokens": Run(lambda: by_tokens(weights=[1, 3]).pack(20).batch(2)),
    "schedule, first phase": Run(lambda: pair_of(weights=[1, 0], schedule={4: [1, 3]}).batch(4)),
    "schedule, later phase": Run(
        lambda: pair_of(schedule={0: [3, 1], 2: [1, 1], 6: [0, 1]}).shuffle(buffer=30).repeat().batch(4), steps=5
    ),
    "schedule of tokens": Run(lambda: by_tokens(temperature=2, schedule={2: [1, 5]}).pack(20).batch(2)),
}

_CURSORS = {
    "not begun": Run(lambda: sifted().batch(4), steps=0),
    "inside a row": Run(lambda: copies().batch(4)),
    "inside a shuffled group": Run(lambda: copies().shuffle(buffer=25, seed=2).batch(4)),
    "end of a shuffled group": Run(lambda: copies().shuffle(buffer=12).batch(4)),
    "shuffled packs": Run(lambda: tokens().pack(10).shuffle(buffer="1kB").batch(2)),
    "inside a row after pack": Run(lambda: tokens().pack(10).flat_map(lambda row: [row] * 4).batch(2)),
    "folded take and repeat": Run(lambda: numbers().repeat(2).skip(115).take(30).repeat().batch(4), steps=9),
    "take and skip of batches": Run(lambda: numbers().batch(4).skip(2).take(9)),
    "take and skip after filter": Run(lambda: sifted().skip(5).take(40).batch(4)),
    "skip of buckets": Run(lambda: tokens().batch(2, bucket=True, window=8).skip(3), options={"lanes": 2}),
    "repeated batches": Run(lambda: few().shuffle(buffer=9).batch(4).repeat(4), steps=7, options={"lanes": 2}),
    "repeated packs": Run(lambda: tokens()[:5].pack(20).repeat().batch(2), steps=7),
    "end of an epoch": Run(lambda: few().shuffle(buffer=9).batch(4), steps=4),
    "later epoch": Run(lambda: few().shuffle(buffer=9).batch(4), steps=10),
    "later epoch after filter": Run(lambda: sifted().shuffle(buffer=30).batch(16), steps=12),
}

_RANKS = {
    "ranks": Run(lambda: numbers().shuffle(buffer=30).batch(4), ranks=2, options={"lanes": 6}),
    "ranks sharing a lane": Run(lambda: sifted().repeat().batch(4), ranks=2, options={"lanes": 1}),
    "ranks before filler": Run(lambda: few().batch(2), steps=2, ranks=3),
    "ranks that drop": Run(lambda: numbers()[:50].batch(3, drop_last=True), ranks=3, options={"uneven": "drop"}),
    "ranks that pack": Run(lambda: tokens().shuffle(buffer=30).pack(20).at_epoch(3).batch(2), ranks=2, options=_KEEP),
    "ranks with a schedule": Run(lambda: by_tokens(schedule={0: [1, 1], 4: [1, 4]}).repeat().batch(2), ranks=2),
}

_CARRIED = {
    "new weights": Run(
        lambda: pair_of(weights=[1, 2]).shuffle(buffer=30).batch(4),
        earlier=(lambda: pair_of(weights=[3, 1]).shuffle(buffer=30).batch(4),),
    ),
    "new task, twice changed": Run(
        lambda: pair_of(sifted, weights=[1, 1]).repeat().batch(3),
        earlier=(lambda: numbers().shuffle(buffer=30).batch(4), lambda: pair_of(weights=[2, 1]).batch(5)),
    ),
    "new length on ranks": Run(
        lambda: tokens().shuffle(buffer=30).repeat().pack(24).batch(2),
        ranks=2,
        earlier=(lambda: tokens().shuffle(buffer=30).repeat().pack(16).batch(2),),
    ),
    "new size, repeated": Run(lambda: numbers().batch(3).repeat(), earlier=(lambda: numbers().batch(4).repeat(),)),
    "new schedule": Run(
        lambda: pair_of(weights=[1, 1], schedule={5: [1, 4]}).batch(4),
        earlier=(lambda: pair_of(weights=[1, 1]).batch(4),),
    ),
}


def with_systems():
    return rows().map(lambda row: {"system": f"You are number {row['n']}, and answer at some length."})


def stored_systems():
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    return sds.from_rows([{"chat": turns, "system": "Be brief. " * (1 + n % 9)} for n in range(40)])


_SYSTEMS = {
    "chats with a system column": Run(lambda: stored_systems().tokenize("bytes", messages="chat").pack(300).batch(1)),
    "chats with a computed system": Run(lambda: with_systems().tokenize("bytes", messages="chat").pack(500).batch(1)),
}

RUNS = _ROWS | _TEXT | _BATCHES | _MIXTURES | _CURSORS | _RANKS | _CARRIED | _SYSTEMS

# These also run as a real job of two processes, which saves with gather=True.
GATHERED = ("ranks that pack", "ranks with a schedule")

TORCH_RUNS = {
    "batches": TorchRun(lambda: tokens().shuffle(buffer=30).pack(20).batch(2), epoch=2),
    "rows": TorchRun(
        lambda: numbers().shuffle(buffer=30), {"rank": 1, "world_size": 3, "uneven": "drop"}, batch_size=4
    ),
    "workers": TorchRun(
        lambda: numbers().shuffle(buffer=30).batch(4), {"rank": 1, "world_size": 2}, workers=2, epoch=1
    ),
}
