"""From the arguments of ``tokenize`` to its stages, refusing those that contradict each other."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, get_args

from streamds.arguments import column_names, one_of, whole_number
from streamds.errors import StreamdsError, suggest
from streamds.recipe.stage import RowStage
from streamds.recipe.style import Side, Style
from streamds.recipe.traits import Cells, Tokens, Traits
from streamds.stages.media.gathering import GatherMedia
from streamds.stages.media.processor import Processor, is_processor
from streamds.stages.styles import CAUSAL, PLAIN, STYLES
from streamds.stages.tokenize.answers import Locator
from streamds.stages.tokenize.cells import TokenizeCells
from streamds.stages.tokenize.chat import SYSTEM, ChatEncoder, SplitTurns, Tools
from streamds.stages.tokenize.encoders import AnswerEncoder, Encoder, WordEncoder
from streamds.stages.tokenize.media import TokenizeMedia
from streamds.stages.tokenize.sequences import Strategy, layout_of
from streamds.stages.tokenize.stage import LengthLimits, Tokenize, decoder_start
from streamds.text import Slot, Tokenizer, load_tokenizer
from streamds.text.chat.messages import read_tools
from streamds.text.chat.template import TRAIN_ON, ChatSettings, ChatTemplate, TrainOn
from streamds.text.templates.files import read_template

_TRUNCATIONS: tuple[Strategy, ...] = ("longest_first", "only_first", "only_second", "error")
# The arguments that name a column from which a model's inputs or targets are made.
_FIELDS = ("text", "pair", "target", "messages", "word_labels", "answers")
# The arguments that mean nothing without another.
_NEEDS = {
    "max_target_length": "target",
    "target_language": "target",
    "decoder_start_id": "target",
    "overlap": "max_length",
    "tools": "messages",
    "chat_template": "messages",
    "chat_options": "messages",
    "train_on": "messages",
    "system": "messages",
    "add_generation_prompt": "messages",
    "label_all_tokens": "word_labels",
}
# The arguments that rule out others.
_EXCLUDES = {
    "answers": ("messages", "target", "word_labels", "style"),
    "offsets": ("messages", "target", "word_labels", "columns"),
    "messages": ("text", "pair", "target", "word_labels", "source_language"),
    "word_labels": ("pair", "target", "style"),
    "add_generation_prompt": ("train_on",),
}


class TokenizeOptions(SimpleNamespace):
    """The arguments of ``Stream.tokenize``, which lists and describes them, as the user gave them."""

    tokenizer: Any
    style: str | None
    truncation: str | bool | None

    def stages(self, before: Traits) -> list[RowStage]:
        gathering = self._gathering(before)
        self._check()
        tokenizer = load_tokenizer(self.tokenizer, engine=self.engine, split_special_tokens=self.split_special_tokens)
        # A model goes on from the end of each line, so a prompt must not end in padding.
        tokens = Tokens(tokenizer, "left" if self.add_generation_prompt else tokenizer.padding_side, PLAIN)
        cells = self._cells()
        stages: list[RowStage] = [gathering] if gathering else []
        if cells and not any(map(self._given, _FIELDS)):
            limits = self._limits(tokenizer, [], cells)
        else:
            encoder, target_encoder = self._encoders(tokenizer, before)
            fields = [*encoder.fields, *(target_encoder.fields if target_encoder else ())]
            limits = self._limits(tokenizer, fields, cells)
            start = decoder_start(tokenizer, self.decoder_start_id) if target_encoder else None
            styled = replace(tokens, style=self._style, decoder_start_id=start)
            if self.messages and self.train_on == "each":
                stages.append(SplitTurns(self.messages))
            locator = Locator(encoder, bool(self.offsets), self.answers)
            type_ids = one_of("token_type_ids", self.token_type_ids, (None, True, False))
            make = partial(TokenizeMedia, gathering) if gathering else Tokenize
            stages.append(make(styled, encoder, target_encoder, limits, locator, type_ids))
        if cells:
            stages.append(TokenizeCells(tokens, cells, self._layout(tokenizer), limits))
        return stages

    def _gathering(self, before: Traits) -> GatherMedia | None:
        """The stage that gives a processor its media. The other stages get its tokenizer and its chat template."""
        given = {"image": self.images, "audio": self.audio}
        named = {kind: column_names("tokenize", names) for kind, names in given.items() if names is not None}
        processor = self.tokenizer if is_processor(self.tokenizer) else None
        self.own_templates = getattr(processor, "chat_template", None)
        self.tokenizer = self.tokenizer if processor is None else processor.tokenizer
        self.has_processor = processor is not None and bool(self.messages or self.target)
        if named and not self.has_processor:
            raise StreamdsError("images= and audio= need a transformers processor, and either messages= or target=.")
        if not self.has_processor:
            return None
        for name in ("overlap", "split_special_tokens", "columns"):
            if self._given(name):
                raise StreamdsError(f"{name} does not go with a processor. For text alone, pass its .tokenizer.")
        self.style = one_of("style", self.style or CAUSAL.name, (CAUSAL.name,)) if self.target else self.style
        return GatherMedia(before, Processor(processor), self.messages, named)

    @property
    def _style(self) -> Style:
        """A chat is causal unless it is a prompt to generate from."""
        return CAUSAL if self.messages and not self.add_generation_prompt else STYLES[self.style]

    def _given(self, name: str) -> bool:
        return getattr(self, name) is not None and getattr(self, name) is not False

    def _check(self) -> None:
        for name in _FIELDS:
            if not isinstance(getattr(self, name), str | None):
                raise StreamdsError(
                    f"{name} must be the name of a column, not {getattr(self, name)!r:.80}. For two texts use pair=, "
                    "and for several separate ones columns=."
                )
        for name, other in _NEEDS.items():
            if self._given(name) and not self._given(other):
                raise StreamdsError(f"tokenize was given {name}, which has no effect without {other}=.")
        for name, others in _EXCLUDES.items():
            for other in others:
                if self._given(name) and self._given(other):
                    raise StreamdsError(f"tokenize takes {name} or {other}, not both.")
        for name, minimum in (("max_length", 1), ("max_target_length", 1), ("overlap", 0)):
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name), minimum))
        if self.truncation is True:  # As transformers spells its default.
            if self.max_length is None and self.max_target_length is None and not isinstance(self.columns, Mapping):
                raise StreamdsError("truncation=True needs max_length=, since the model's own limit is never guessed.")
            self.truncation = None
        if self.truncation in (False, "do_not_truncate"):
            if self.max_length is not None or self.max_target_length is not None:
                raise StreamdsError(
                    f"truncation={self.truncation!r} does not go with a max_length, which cuts rows. Leave out both to "
                    "cut nothing. To pad to a length, use batch(length=)."
                )
            self.truncation = None
        one_of("style", self.style, (CAUSAL.name, None) if self.messages else tuple(STYLES))
        if self.target and not self.style:
            raise StreamdsError(
                'A target needs a style: style="seq2seq" for an encoder and decoder such as T5, or style="causal" '
                "for a decoder such as GPT-2."
            )
        for name in ("pair", "max_target_length", "target_language", "decoder_start_id"):
            if self._given(name) and self._style.predicts_next_token:
                raise StreamdsError(f'{name} has no meaning with style="{self._style.name}", where a row is one text.')
        if self.answers and self.pair and self.truncation in ("longest_first", "error"):
            raise StreamdsError("With answers, truncation names the text that holds them. By default that is pair.")
        if self.overlap is not None and (self.truncation == "error" or self.columns is not None):
            raise StreamdsError('overlap does not go with truncation="error" or with columns.')

    def _cells(self) -> list[Cells]:
        if self.columns is None:
            return []
        paths = [self.columns] if isinstance(self.columns, str) else self.columns
        if not isinstance(paths, Mapping | Sequence) or not paths or not all(isinstance(path, str) for path in paths):
            raise StreamdsError(f"columns must list names, or map each to its max length, not {self.columns!r}.")
        limits = paths if isinstance(paths, Mapping) else dict.fromkeys(paths, self.max_length)
        return [
            Cells(path, f"{path}_ids", self.max_length if limit is None else whole_number(f"columns[{path!r}]", limit))
            for path, limit in limits.items()
        ]

    def _limits(self, tokenizer: Tokenizer, fields: list[str], cells: list[Cells]) -> LengthLimits:
        # These are the fields that share ``max_length``. A user may name one of them as the one to cut.
        sharing = fields[:-1] if self.word_labels or (self.target and self._style.has_target_sequence) else fields
        strategies: tuple[Strategy, ...] = ("only_first", "only_second")
        truncation = dict(zip(sharing, strategies, strict=False)).get(str(self.truncation))
        if truncation is None and self.truncation is not None:
            one_of("truncation", self.truncation, (*_TRUNCATIONS, *sharing))
            truncation = one_of("truncation", self.truncation, _TRUNCATIONS)
        if truncation is None and self.answers and self.pair:
            truncation = "only_second"  # The answers are in the text that is cut.
        names = [*fields, *(each.path for each in cells)]
        side = self.truncation_side or tokenizer.truncation_side
        has_prompt = self.messages or (self.target and self._style.predicts_next_token)
        is_default = truncation is None and self.overlap is None and not self.truncation_side and side == "right"
        if has_prompt and self.max_length is not None and is_default:
            truncation = "prompt_first"
        given = side if isinstance(side, Mapping) else dict.fromkeys(names, side)
        sides: dict[str, Side] = {name: one_of("truncation_side", given[name], get_args(Side)) for name in given}
        for name in sides:
            if name not in names:
                raise StreamdsError(f"truncation_side names {name!r}, which is not tokenized. {suggest(name, names)}")
        target_limit = self.max_target_length or (self.max_length if self._style.has_target_sequence else None)
        return LengthLimits(self.max_length, target_limit, truncation, sides, self.overlap)

    def _encoders(self, tokenizer: Tokenizer, before: Traits) -> tuple[Encoder, Encoder | None]:
        text = self.text or "text"
        if self.messages:
            return self._chat_encoder(self.messages, tokenizer, before), None
        if self.word_labels:
            layout = self._layout(tokenizer)
            classes = before.label_names.get(self.word_labels, ()) if self.label_all_tokens else ()
            return WordEncoder(tokenizer, (text, self.word_labels), layout, self.label_all_tokens, classes), None
        if self.target and self._style.predicts_next_token:
            return AnswerEncoder.of(tokenizer, text, self.target, self.add_special_tokens), None
        fields = (text, self.pair) if self.pair else (text,)
        encoder = Encoder(tokenizer, fields, self._layout(tokenizer, pair=bool(self.pair)))
        if not self.target:
            return encoder, None
        layout = self._layout(tokenizer, target=True)
        languages = [slot.id or 0 for slot in layout if _is_language(tokenizer, slot)]
        if languages and not self.target_language and not getattr(self.tokenizer, "tgt_lang", None):
            raise StreamdsError(
                f"The tokenizer {tokenizer.name!r} marks each text with its language, and would mark the targets with "
                f"{tokenizer.tokens(languages)[0]!r}. Say which it is, with source_language= and target_language=."
            )
        return encoder, Encoder(tokenizer.for_targets(), (self.target,), layout)

    def _layout(self, tokenizer: Tokenizer, pair: bool = False, target: bool = False) -> tuple[Slot, ...]:
        language = self.target_language if target else self.source_language
        layout = tokenizer.layout(pair=pair, target=target and not language)
        if not self.add_special_tokens:
            return tuple(slot for slot in layout if slot.sequence is not None)
        if language is None:
            return layout
        id = tokenizer.token_id(language)
        if id is None or not any(_is_language(tokenizer, slot) for slot in layout):
            problem = f"has no token {language!r}" if id is None else "does not mark texts with their language"
            raise StreamdsError(f"The tokenizer {tokenizer.name!r} {problem}. Use a code of its own, as mBART's fr_XX.")
        return tuple(slot._replace(id=id) if _is_language(tokenizer, slot) else slot for slot in layout)

    def _chat_encoder(self, messages: str, tokenizer: Tokenizer, before: Traits) -> ChatEncoder:
        if isinstance(self.tools, str):
            before.require([self.tools], "tokenize")
        if isinstance(self.system, str):
            before.require_path(self.system, "system= names a column, so tokenize")
        encoder = chat_encoder(
            tokenizer,
            messages,
            train_on=None if self.add_generation_prompt else one_of("train_on", self.train_on or "assistant", TRAIN_ON),
            tools=self.tools,
            system=self.system,
            chat_template=self.chat_template,
            chat_options=self.chat_options,
            own_templates=self.own_templates,
        )
        if self.has_processor:  # Unlike a tokenizer, it adds special ids to a chat that begins with no start token.
            template = encoder.templates["default"]
            text = template.jinja.render(template.forms.exchanges(1), template.forms.tools).text
            if not text.startswith(tokenizer.special_tokens.get("bos_token", "\0")):
                return replace(encoder, layout=self._layout(tokenizer))
        if self.split_special_tokens:  # The template's own special tokens must still be read as such.
            plain = load_tokenizer(self.tokenizer, engine=self.engine)
            return replace(encoder, tokenizer=plain, quotes_all=True)
        return encoder


def chat_encoder(
    tokenizer: Tokenizer,
    messages: str,
    *,
    train_on: TrainOn | None,
    tools: str | Sequence[Mapping[str, object]] | None = None,
    system: str | bool | None = None,
    chat_template: str | os.PathLike | None = None,
    chat_options: Mapping[str, object] | None = None,
    own_templates: str | dict[str, str] | None = None,
) -> ChatEncoder:
    """The encoder of a column of chats. The arguments are those of ``tokenize``; no ``train_on`` makes prompts.

    ``own_templates`` are those of a processor, which take the place of its tokenizer's.
    """
    if tokenizer.is_makers:  # Most would spell out a template's special tokens as ordinary text.
        raise StreamdsError(
            f"The tokenizer {tokenizer.name!r} has no chat template, and cannot follow one. For chats, pass the "
            "model's hub name or tokenizer.json."
        )
    given = read_template(chat_template) if isinstance(chat_template, os.PathLike) else chat_template
    own = {"default": own_templates} if isinstance(own_templates, str) else own_templates
    sources = {} if given and "{" in given else own or tokenizer.chat_templates()
    if not isinstance(system, str | None) and system is not False:
        raise StreamdsError(f"system must be the name of a column, or False to use none, not {system!r:.80}.")
    if given is not None:
        sources = {"default": sources.get(given, given)}
    if "default" not in sources or "{" not in sources["default"]:
        raise StreamdsError(
            f"The tokenizer {tokenizer.name!r} has no {given or 'default'!r} chat template. Use the tokenizer of "
            "an instruction-tuned model, or pass chat_template= as Jinja text or as a pathlib.Path."
        )
    found: str | Tools
    try:
        options = json.loads(json.dumps(dict(chat_options or {})))
        if isinstance(tools, str | None):
            found = "tools" if tools is None else tools
        else:
            found = read_tools(json.loads(json.dumps(tools))) or []
    except (TypeError, ValueError) as error:
        raise StreamdsError(f"tools and chat_options must be plain JSON values: {error}.") from None
    column = SYSTEM if system is None else system or None
    special_tokens = tuple(tokenizer.tokens(sorted(tokenizer.special_ids)))
    settings = ChatSettings({**tokenizer.special_tokens, **options}, special_tokens, train_on)
    templates = {name: ChatTemplate(sources[name], settings) for name in sources if name in ("default", "tool_use")}
    return ChatEncoder(tokenizer, (messages,), layout_of(), templates, found, column)


def _is_language(tokenizer: Tokenizer, slot: Slot) -> bool:
    """Translation tokenizers put a language's token beside the usual ones that open and end a text."""
    usual = {tokenizer.special_tokens.get(f"{role}_token") for role in ("bos", "eos", "cls", "sep")}
    return slot.id is not None and any(usual) and tokenizer.tokens([slot.id])[0] not in usual
