"""``read_recipe``: a stream from a TOML or YAML file. A recipe file names verbs and plain values, and never code."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from streamds import dataset
from streamds.arguments import one_of
from streamds.columns.expression_text import parse_expression
from streamds.errors import StreamdsError, suggest
from streamds.mixing import mix
from streamds.sources.opening import reading_names
from streamds.storage import redact
from streamds.stream import Stream
from streamds.text.templates.files import SUFFIXES, parse_file, read_template, read_templates, read_text, suffix_of

_SOURCE_KEYS = ("dataset", "split", "subset", "columns", "version", "reading", "tokens")
_TOKEN_KEYS = ("dtype", "length", "offset")
_OPENING = ("storage_options", "cache", "retry", "allow_outside")
_VERBS = (
    "select",
    "drop",
    "rename",
    "filter",
    "decode",
    "prompt",
    "tokenize",
    "tokenize_completions",
    "mask_tokens",
    "corrupt_spans",
    "holdout",
    "permute",
    "sort",
    "deduplicate",
    "shuffle",
    "take",
    "skip",
    "repeat",
    "pack",
    "batch",
)
_IN_PYTHON = ("streams", "collate")  # Arguments that no file can give.
_MOST_VALUES = 1_000_000


def read_recipe(path: str | os.PathLike[str], *, split: str | None = None, **opening: Any) -> Stream:
    """The stream that a TOML, YAML or JSON file describes. Its paths are relative to the file.

    ::

        dataset = "data/reviews"
        prompt.input = "Is this review positive? {{ sentence }}"
        tokenize = { tokenizer = "bytes", text = "input", max_length = 128 }
        batch = 32

    >>> loader = sds.Loader(sds.read_recipe("reviews.toml"))  # doctest: +SKIP

    Args:
        split: Read this split of every task, whichever the file names. Few-shot examples keep theirs.
        opening: ``storage_options``, ``cache``, ``retry`` and ``allow_outside``, as for ``open``.
    """
    for name in opening:
        if name not in _OPENING:
            raise StreamdsError(f"read_recipe has no option {name!r}. {suggest(name, ['split', *_OPENING])}")
    return _RecipeFile(os.fspath(path), split, opening).stream()


class _RecipeError(StreamdsError):
    """It names the file and the key already."""


class _RecipeFile:
    """Builds the stream of one file. A ``key`` says where in the file a value stands, as in ``tasks.news.take``."""

    def __init__(self, path: str, split: str | None, opening: dict[str, Any]) -> None:
        self._path, self._split, self._opening = path, split, opening
        self._is_local, self._storage_options = "://" not in path, opening.get("storage_options")

    def stream(self) -> Stream:
        where, suffix = redact(self._path), suffix_of(self._path)
        if suffix not in SUFFIXES:
            raise StreamdsError(f"A recipe file is a .toml, .yaml or .json file, which {where} is not.")
        text = read_text(self._path, self._storage_options, "recipe")
        try:
            content = parse_file(text, suffix, where)
            if suffix != ".toml":
                self._check_tree(text)
            return self._build(content, "")
        except RecursionError:
            raise StreamdsError(f"{where} is nested too deep, or holds itself.") from None

    def _check_tree(self, text: str) -> None:
        """YAML lets a repeated key replace the first in silence, and its aliases can multiply without bound."""
        import yaml

        try:
            waiting, seen = [(yaml.compose(text, yaml.SafeLoader), "")], 0
        except yaml.YAMLError:  # JSON that is not YAML, as with tabs.
            return
        while waiting:
            (node, key), seen = waiting.pop(), seen + 1
            if seen > _MOST_VALUES or len(key) > 1000:
                raise RecursionError
            if isinstance(node, yaml.MappingNode):
                names: set[str] = set()
                for name, value in node.value:
                    if name.value in names:
                        raise self._error(_join(key, name.value), "it is given twice. To repeat a verb, use steps.")
                    names.add(name.value)
                    waiting.append((value, _join(key, name.value)))
            elif isinstance(node, yaml.SequenceNode):
                waiting += [(item, f"{key}[{place}]") for place, item in enumerate(node.value)]

    def _error(self, key: str, problem: str) -> StreamdsError:
        return _RecipeError(f"{redact(self._path)}{f', at {key}' if key else ''}: {problem}")

    @contextmanager
    def _at(self, key: str) -> Iterator[None]:
        try:
            yield
        except _RecipeError:
            raise
        except StreamdsError as error:
            raise self._error(key, str(error)) from error
        except (TypeError, ValueError, AttributeError) as error:
            raise self._error(key, f"a value is not of the kind that is needed ({error}).") from error

    def _table(self, value: object, key: str, known: tuple[str, ...] | None = None) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise self._error(key, f"a table of keys and values is needed, not {value!r:.60}.")
        for name in value:
            if not isinstance(name, str):
                raise self._error(_join(key, name), "a key must be text. Put it in quotes.")
            if known is not None and name not in known:
                hint = suggest(name, known)
                if name in ("map", "flat_map", "map_batches", "collate"):
                    hint = "A recipe file runs no code: apply functions in Python, to what read_recipe returns."
                raise self._error(_join(key, name), f"this key is unknown. {hint}")
        return dict(value)

    def _build(self, content: object, key: str) -> Stream:
        is_mixture = isinstance(content, dict) and "tasks" in content
        own = ("tasks", "mix") if is_mixture else (*_SOURCE_KEYS, "tasks")
        weight = ("weight",) if key else ()  # Only a task has one.
        table = self._table(content, key, (*own, *weight, "steps", *_VERBS))
        stream = self._mixture(table, key) if is_mixture else self._open(table, key, self._split)
        for name, value in table.items():
            if name in _VERBS:
                stream = self._apply(stream, name, value, _join(key, name))
            elif name == "steps":
                if not isinstance(value, list):
                    raise self._error(_join(key, name), "a list of tables is needed, as in [{take = 9}, {repeat = 2}].")
                for place, step in enumerate(value):
                    at = f"{_join(key, name)}[{place}]"
                    for verb, given in self._table(step, at, _VERBS).items():
                        stream = self._apply(stream, verb, given, _join(at, verb))
        return stream

    def _open(self, table: dict[str, Any], key: str, split: str | None) -> Stream:
        if not isinstance(table.get("dataset"), str):
            raise self._error(_join(key, "dataset"), "the path or URL of a dataset is needed here, or else tasks.")
        given = {name: table[name] for name in _SOURCE_KEYS[1:] if name in table}
        given |= self._table(given.pop("reading", {}), _join(key, "reading"), reading_names())
        if split is not None:
            given["split"] = split
        tokens = given.pop("tokens", table["dataset"].endswith(".idx"))
        try:
            if tokens is not False:
                options = {} if tokens is True else self._table(tokens, _join(key, "tokens"), _TOKEN_KEYS)
                options |= self._table(given, key, ("split",)) | self._opening
                options.pop("allow_outside", None)
                return dataset.open_tokens(self._resolve(table["dataset"]), **options)
            return dataset.open(self._resolve(table["dataset"]), **given, **self._opening)
        except _RecipeError:
            raise
        except StreamdsError as error:
            blamed = next((name for name in given if name.removesuffix("s") + " " in str(error)), "dataset")
            raise self._error(_join(key, blamed), str(error)) from error

    def _mixture(self, table: dict[str, Any], key: str) -> Stream:
        at, tasks_key = _join(key, "mix"), _join(key, "tasks")
        tasks = self._table(table["tasks"], tasks_key)
        streams = {name: self._build(task, _join(tasks_key, name)) for name, task in tasks.items()}
        options = self._options(mix, table.get("mix", {}), at)
        if weights := {name: task["weight"] for name, task in tasks.items() if "weight" in task}:
            if "weights" in options:
                raise self._error(_join(at, "weights"), "tasks have weights of their own. Give them in one place.")
            for name in tasks:
                if name not in weights or isinstance(weights[name], bool | str):
                    raise self._error(f"{tasks_key}.{name}.weight", "each task needs a number, once any has a weight.")
            options["weights"] = weights
        if isinstance(schedule := options.get("schedule"), dict):  # TOML's keys are always text.
            is_number = re.compile(r"\d+(_\d+)*(\.\d+)?(e\d+)?").fullmatch
            options["schedule"] = {float(at) if is_number(str(at)) else at: each for at, each in schedule.items()}
        with self._at(at if "mix" in table else tasks_key):
            return mix(streams, **options)

    def _options(self, function: Callable[..., object], value: object, key: str) -> dict[str, Any]:
        """A table is the function's keywords, true stands for no arguments, and any other value is the first."""
        parameters = {name: each for name, each in signature(function).parameters.items() if name not in _IN_PYTHON}
        if not isinstance(value, dict):
            value = {} if value is None or value is True else {next(iter(parameters)): value}
        options = self._table(value, key, tuple(parameters))
        for name, each in parameters.items():
            if name not in options and each.default is each.empty:
                raise self._error(_join(key, name), "this key is needed.")
            if each.annotation is bool and not isinstance(options.get(name, False), bool):
                raise self._error(_join(key, name), f"true or false is needed, not {options[name]!r:.60}.")
        return options

    def _apply(self, stream: Stream, verb: str, value: object, key: str) -> Stream:
        if value is False:
            return stream
        if not hasattr(stream, verb):
            raise self._error(key, f"{verb} needs rows by number, so it must come before shuffle, holdout and mixing.")
        method = getattr(stream, verb)
        with self._at(key):
            if verb in ("select", "drop", "rename"):
                return method(self._table(value, key) if verb == "rename" else value)
            if verb == "filter":
                return method(parse_expression(value))
            if verb == "prompt":
                return method(**self._prompt(value, key))
            if verb == "holdout":
                given = dict(value) if isinstance(value, dict) else {} if value is True else {"fraction": value}
                with self._at(_join(key, "side")):
                    side = one_of("side", given.pop("side", "rest"), ("rest", "held"))
                return method(**self._options(method, given, key))[side == "held"]
            options = self._options(method, value, key)
            if verb == "tokenize_completions" and options.get("prompt") is False:  # TOML has no null.
                options["prompt"] = None
            if verb in ("tokenize", "tokenize_completions"):
                options["tokenizer"] = self._tokenizer(options["tokenizer"], _join(key, "tokenizer"))
                if "chat_template" in options:
                    options["chat_template"] = self._template(options["chat_template"], _join(key, "chat_template"))
            return method(**options)

    def _prompt(self, value: object, key: str) -> dict[str, object]:
        fields = self._table({"file": value} if isinstance(value, str) else value, key)
        options: dict[str, object] = {name: fields.pop(name) for name in ("seed", "shots") if name in fields}
        if "examples" in fields:
            at, given = _join(key, "examples"), fields.pop("examples")
            table = self._table({"dataset": given} if isinstance(given, str) else given, at, _SOURCE_KEYS)
            options["examples"] = self._open(table, at, None)
        if "file" in fields:
            path = self._resolve(fields.pop("file"))
            options |= read_templates(path, storage_options=self._storage_options)
        for name, given in fields.items():
            at = _join(key, name)
            is_list = isinstance(given, list)
            options[name] = [self._template(each, at) for each in given] if is_list else self._template(given, at)
        return options

    def _template(self, value: object, key: str) -> str:
        if isinstance(value, str):
            return value
        if not (isinstance(value, Mapping) and list(value) == ["file"]):
            raise self._error(key, f'a template in quotes, or {{file = "a.jinja"}}, is needed, not {value!r:.60}.')
        with self._at(key):
            return read_template(self._resolve(value["file"]), self._storage_options)

    def _tokenizer(self, name: object, key: str) -> object:
        if not isinstance(name, str):
            raise self._error(key, f'a hub name, a path or "bytes" is needed, not {name!r:.60}.')
        from streamds.text.tokenizers import loading, makers  # These load ``tokenizers``.

        if makers.is_makers_name(name) and not name.startswith("tiktoken:"):
            with self._at(key):
                return loading.load_tokenizer(self._resolve(name), storage_options=self._storage_options)
        is_path = name.startswith((".", "~")) or (name not in ("bytes", "") and Path(self._resolve(name)).exists())
        return self._resolve(name) if self._is_local and is_path else name

    def _resolve(self, path: str) -> str:
        if "://" in path or os.path.isabs(os.path.expanduser(path)):
            return path
        if self._is_local:
            return os.path.abspath(os.path.join(os.path.dirname(os.path.expanduser(self._path)), path))
        if self._path.startswith(("http://", "https://")):
            return urljoin(self._path, path)
        scheme, _, rest = self._path.rpartition("://")
        return f"{scheme}://{posixpath.normpath(posixpath.join(posixpath.dirname(rest), path))}"


def _join(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)
