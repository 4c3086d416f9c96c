"""A tokenizer from the files of a folder or of a hub repository, without transformers."""

import dataclasses
import json
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, AnyStr

import tokenizers

from streamds.errors import StreamdsError, notice
from streamds.text.tokenizers.definition import Definition, layouts_of

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

# Older repositories leave these roles to the defaults of a transformers class. A name counts only if it is special.
CUSTOMARY = {
    "bos_token": ("<s>", "<bos>", "[BOS]", "<|begin_of_text|>"),
    "eos_token": ("</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>"),
    "unk_token": ("<unk>", "[UNK]"),
    "sep_token": ("<sep>", "[SEP]"),
    "pad_token": ("<pad>", "[PAD]", "<|pad|>"),
    "cls_token": ("<cls>", "[CLS]"),
    "mask_token": ("<mask>", "[MASK]"),
}
_NAMED_TEMPLATES = "additional_chat_templates"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class ModelFiles:
    """The files of one model: in a folder, beside a tokenizer's file, or on the hub and in its cache."""

    def __init__(self, name: str) -> None:
        self.name = name
        path = Path(name).expanduser()
        self.tokenizer_file = path.name if path.is_file() else "tokenizer.json"
        self.folder = path.parent if path.is_file() else path if path.is_dir() else None
        self._problem: BaseException | None = None
        self._repository_exists = False

    def stamp(self) -> tuple[tuple[str, int, int], ...]:
        """Changes when a local file does."""
        if self.folder is None:
            return ()
        paths = [self.folder / self.tokenizer_file, *self.folder.glob("*.json"), *self.folder.glob("*.jinja")]
        paths += self.folder.glob(f"{_NAMED_TEMPLATES}/*.jinja")
        stats = [(str(path.absolute()), path.stat()) for path in paths if path.exists()]
        return tuple(sorted((path, stat.st_mtime_ns, stat.st_size) for path, stat in stats))

    def text(self, file: str) -> str | None:
        return self._read(file, lambda path: path.read_text(encoding="utf-8"))

    def _read(self, file: str, read: Callable[[Path], AnyStr]) -> AnyStr | None:
        path = self.folder / file if self.folder else self._download(file)
        if path is None or not os.path.lexists(path):  # A link whose target is gone is a fault, not an absence.
            return None
        try:
            return read(path)
        except (OSError, UnicodeDecodeError) as error:
            raise StreamdsError(f"Cannot read {file} of the tokenizer {self.name!r}: {error}") from error

    def config(self, file: str) -> dict[str, Any]:
        """A JSON file's settings, which are empty if it is missing. Each model has keys of its own."""
        try:
            config = json.loads(self.text(file) or "{}")
        except ValueError as error:
            raise StreamdsError(f"{file} of the tokenizer {self.name!r} is not valid JSON: {error}") from error
        return config if isinstance(config, dict) else {}

    def _download(self, file: str) -> Path | None:
        """None only if the file is known not to exist. A config that was passed over would change the ids."""
        import huggingface_hub

        try:
            path = Path(huggingface_hub.hf_hub_download(self.name, file))
        except Exception as error:  # The hub's errors share no base.
            # The client wraps most of the hub's answers in a LocalEntryNotFoundError, whatever they were.
            self._problem = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
            if self._is_absent(file, self._problem):
                return None
            if file == self.tokenizer_file:
                raise self._not_found() from error
            raise StreamdsError(
                f"Cannot fetch {file} of the tokenizer {self.name!r} ({_first_line(self._problem)}). Check your "
                "connection and HF_TOKEN. To use only what is downloaded already, set HF_HUB_OFFLINE=1."
            ) from error
        self._repository_exists = True
        return path

    def _is_absent(self, file: str, error: BaseException) -> bool:
        import huggingface_hub
        from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

        if isinstance(error, HFValidationError) or huggingface_hub.constants.HF_HUB_OFFLINE:
            return True
        if huggingface_hub.try_to_load_from_cache(self.name, file) is huggingface_hub._CACHED_NO_EXIST:
            return True  # The hub said so earlier, of the revision in the cache.
        if isinstance(error, RepositoryNotFoundError):  # The hub says the same of one that needs a token.
            return not self._repository_exists and not isinstance(error, GatedRepoError)
        return getattr(getattr(error, "response", None), "status_code", None) == 404

    def backend(self) -> tokenizers.Tokenizer:
        data = self._read(self.tokenizer_file, Path.read_bytes)  # As text it would take four times the memory.
        if data is None:
            problem = self._not_found()
            if self.text("tokenizer_config.json") or self.text("config.json"):
                problem = StreamdsError(
                    f"The model {self.name!r} has no tokenizer.json. In place of its name, pass the path of its "
                    f"SentencePiece .model or tekken.json, or else the object "
                    f"transformers.AutoTokenizer.from_pretrained({self.name!r})."
                )
            raise problem from self._problem
        try:
            return tokenizers.Tokenizer.from_buffer(data)
        except Exception as error:  # tokenizers raises bare Exception.
            raise StreamdsError(f"{self.tokenizer_file} of {self.name!r} is not a valid tokenizer: {error}") from error

    def _not_found(self) -> StreamdsError:
        cause = f" ({_first_line(self._problem)})" if self._problem else ""
        place = f"the folder {self.name!r}" if self.folder else f"{self.name!r}, as a path or on the hub{cause}"
        return StreamdsError(
            f'Found no tokenizer.json in {place}. Check the name, or use "bytes". The tokenizer comes before the '
            'column, as in tokenize("google-t5/t5-small", "text").'
        )

    def chat_template(self, configured: str | list[dict[str, str]] | None) -> str | dict[str, str] | None:
        """One template, or several by name. Template files take the place of what the config holds."""
        default = self.text("chat_template.jinja")
        if self.folder and (named := _named_templates(self.folder)):
            return named if default is None else {"default": default, **named}
        template = default or configured
        return {entry["name"]: entry["template"] for entry in template} if isinstance(template, list) else template

    def hub_templates(self) -> dict[str, str]:
        """The chat templates that a repository has by name. Only a listing shows them, so this is asked on demand."""
        import huggingface_hub

        try:
            paths = [entry.path for entry in huggingface_hub.list_repo_tree(self.name, _NAMED_TEMPLATES)]
        except Exception as error:  # The hub's errors share no base.
            paths = []
            is_absent = getattr(getattr(error, "response", None), "status_code", None) == 404
            if not is_absent and not huggingface_hub.constants.HF_HUB_OFFLINE:
                notice(f"cannot list the chat templates of {self.name!r} ({_first_line(error)}). Using those at hand.")
        for path in paths:
            self._download(path)
        downloaded = huggingface_hub.try_to_load_from_cache(self.name, self.tokenizer_file)
        return _named_templates(Path(downloaded).parent) if isinstance(downloaded, str) else {}

    def decoder_start_id(self) -> int | None:
        for file in ("config.json", "generation_config.json"):
            if isinstance(start := self.config(file).get("decoder_start_token_id"), int):
                return start
        return None


def _named_templates(folder: Path) -> dict[str, str]:
    paths = sorted(folder.glob(f"{_NAMED_TEMPLATES}/*.jinja"))
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


@cache
def hub_templates(repository: str) -> dict[str, str]:
    return ModelFiles(repository).hub_templates()


def define_from_files(files: ModelFiles, split_special_tokens: bool) -> Definition:
    backend = files.backend()
    settings = files.config("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # Before that key existed, this file had the last word.
        settings |= files.config("special_tokens_map.json")
    _add_declared_tokens(backend, settings)
    split_special_tokens = split_special_tokens or bool(settings.get("split_special_tokens"))
    chat_template = files.chat_template(settings.get("chat_template"))
    definition = define(backend, split_special_tokens, settings, files.config("config.json"), chat_template)
    return dataclasses.replace(
        definition,
        model=backend.model,
        repository=None if files.folder else files.name,
        # As in transformers, the config comes before the settings that tokenizer.json was saved with.
        padding_side=settings.get("padding_side") or (backend.padding or {}).get("direction", "right"),
        truncation_side=settings.get("truncation_side") or (backend.truncation or {}).get("direction", "right"),
    )


def define(
    backend: tokenizers.Tokenizer,
    split_special_tokens: bool,
    settings: dict[str, Any],
    model_config: dict[str, Any],
    chat_template: str | dict[str, str] | None,
) -> Definition:
    """A definition from a backend, which is left as it is, and whatever config came with it."""
    special_tokens = _special_tokens(backend, settings, model_config)
    layouts = layouts_of(backend.post_processor)
    if "model_input_names" in settings:
        uses_type_ids = "token_type_ids" in settings["model_input_names"]
    elif model_config:
        uses_type_ids = (model_config.get("type_vocab_size") or 0) > 1
    else:
        uses_type_ids = "cls_token" in special_tokens and any(slot.type_id for slot in layouts.pair)
    source = source_of(backend)
    return Definition(source, split_special_tokens, special_tokens, chat_template, uses_type_ids, layouts, layouts)


def source_of(backend: tokenizers.Tokenizer) -> str:
    """A backend's JSON less its padding and truncation, which transformers rewrites at every call."""
    try:
        text = backend.to_str()
    except Exception as error:
        raise StreamdsError(
            f"This tokenizer cannot be copied to workers ({error}). Replace its components that are written in "
            "Python, or call it yourself in map_batches."
        ) from error
    # Only the short head is parsed: the vocabulary after it runs to megabytes.
    head = text[: text.index(',"added_tokens":')]
    settings = json.loads(head + "}") | {"truncation": None, "padding": None}
    plain_head = json.dumps(settings, separators=(",", ":"))[:-1]
    return text if plain_head == head else plain_head + text[len(head) :]


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _content(token: object) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _add_declared_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """Tokens that the config adds and tokenizer.json lacks, in the order that gives them transformers' ids."""
    numbered = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    named = [settings.get(role) for role in ROLES]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key) or []
        named += more.values() if isinstance(more, dict) else more
    declared = [token for _, token in numbered]
    declared += [
        {"normalized": False, **(token if isinstance(token, dict) else {"content": token}), "special": True}
        for token in named
        if _content(token)
    ]
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    missing = []
    for token in declared:
        if token["content"] not in known:
            known.add(token["content"])
            missing.append(tokenizers.AddedToken(token["content"], **{f: token[f] for f in _TOKEN_FLAGS if f in token}))
    if missing:
        backend.add_tokens(missing)


def _special_tokens(
    backend: tokenizers.Tokenizer, settings: dict[str, Any], model_config: dict[str, Any]
) -> dict[str, str]:
    special = {id: token.content for id, token in backend.get_added_tokens_decoder().items() if token.special}
    found = {key: _content(value) for key, value in settings.items() if key.endswith("_token")}
    if backend.padding and backend.token_to_id(backend.padding["pad_token"]) == backend.padding["pad_id"]:
        found.setdefault("pad_token", backend.padding["pad_token"])
    for role in ROLES:
        id = model_config.get(f"{role}_id")
        customary = next((name for name in CUSTOMARY[role] if name in special.values()), None)
        found.setdefault(role, special[id] if isinstance(id, int) and id in special else customary)
    return {role: token for role, token in found.items() if token is not None}
