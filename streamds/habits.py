"""What people type from habit of other libraries, and the line to write here instead.

``HABITS`` is the one table of these. Errors quote it, and the tests run each line.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, NamedTuple, NoReturn, ParamSpec, TypeVar

from streamds.errors import StreamdsError, suggest

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Class = TypeVar("Class", bound=type)


class UnknownName(StreamdsError, AttributeError):
    """Also an AttributeError, so that ``hasattr`` and ``getattr`` work."""


class UnknownArgument(StreamdsError, TypeError):
    """Also a TypeError, as from any call that does not fit."""


class UnknownImport(StreamdsError, ImportError):
    """Also an ImportError, as for any name that a module lacks."""


class UnknownColumn(StreamdsError, KeyError):
    """Also a KeyError, as from any mapping."""

    def __str__(self) -> str:
        return str(self.args[0])  # A KeyError would show it in quotes.


class Habit(NamedTuple):
    """``names`` are attributes of a class or of the package, or keywords of a call. Spaces separate several.

    The name ``*`` stands for more positional arguments than the call takes.
    """

    owners: str  # A class's name or "streamds" for attributes; a function's name and "()" for keywords.
    names: str
    line: str
    note: str = ""


_NO_CACHE = "Functions run as rows are read, with no cache or progress bar. This keeps the result."
_FUNCTIONS = "map() map_batches() filter() flat_map()"
_TOKENIZE = "tokenize() tokenize_completions()"

# fmt: off
HABITS = (
    # Loading.
    Habit("streamds", "load_dataset load_from_disk load DatasetDict IterableDatasetDict",
          'sds.open(url, split="train")',
          'For the Hub, url is "hf://datasets/OWNER/NAME". Each split is opened apart.'),
    Habit("open()", "name config config_name *", "sds.open(url, subset=name)",
          'For the Hub, url is "hf://datasets/OWNER/NAME".'),
    Habit("open()", "path data_files data_dir streaming trust_remote_code num_proc", "sds.open(url)",
          "url is a file, a glob, a folder or a repository. It always streams."),
    Habit("open()", "revision", 'sds.open("hf://datasets/OWNER/NAME@REVISION")'),
    Habit("open()", "token use_auth_token", 'sds.open(url, storage_options={"token": token})',
          "HF_TOKEN and a saved login work too."),
    Habit("open()", "cache_dir", "sds.open(url, cache=folder)"),
    Habit("open()", "keep_in_memory", "sds.open(url).in_memory()"),
    Habit("Stream streamds", "from_list from_dict from_pandas from_polars from_generator", "sds.from_rows(rows)",
          "rows is an iterable of dicts, an Arrow table or a data frame."),
    Habit("Stream streamds", "from_json from_csv from_text from_parquet", "sds.open(url)"),
    Habit("Stream", "load_from_disk", "sds.open(url)"),
    Habit("Stream", "keys items values", "sds.open(url).splits", "A dataset is one split. Open others with split=."),
    Habit("Splits", "map filter shuffle sort remove_columns rename_column rename_columns select_columns cast_column "
          "with_format set_format with_transform set_transform column_names num_rows save_to_disk push_to_hub",
          "{name: ds.map(function) for name, ds in sets.items()}", "The sets are in a plain dict."),
    Habit("streamds", "concatenate_datasets", "sds.concat([a, b])"),
    Habit("concat()", "* dsets axis", "sds.concat([a, b])", "It joins rows. To add columns, use map."),
    Habit("streamds", "interleave_datasets", 'sds.mix({"a": a, "b": b}, weights=[0.2, 0.8])'),
    Habit("mix()", "probabilities seed", 'sds.mix({"a": a, "b": b}, weights=[0.2, 0.8])',
          "Tasks take turns, so shares are exact and need no seed."),
    Habit("mix()", "stopping_strategy", 'sds.mix({"a": a, "b": b}, weights=[0.2, 0.8], until="first")'),
    Habit("streamds", "IterableDataset", "ds.shuffle()", "Every dataset streams."),
    Habit("streamds", "DataLoader StreamingDataLoader DistributedSampler split_dataset_by_node",
          "sds.Loader(ds.batch(32))"),
    Habit("streamds", "Trainer Seq2SeqTrainer", "from streamds.integrations.transformers import Trainer"),
    # Columns and rows.
    Habit("Stream", "features info", "ds.schema", "Class names are in ds.label_names."),
    Habit("Stream", "shape num_columns", "len(ds), len(ds.column_names)"),
    Habit("Stream", "columns", "ds.column_names"),
    Habit("Stream", "select_columns", 'ds.select("text", "label")'),
    Habit("Stream", "rename_column rename_columns", 'ds.rename(text="input")'),
    Habit("Stream", "add_column", 'ds.map(lambda row, index: {"new": values[index]}, with_indices=True)'),
    Habit("Stream", "add_item", "sds.concat([ds, sds.from_rows([row])])"),
    Habit("Stream", "cast cast_column", 'ds.save(folder, types={"label": "int32"})',
          "For images and audio, use decode."),
    Habit("streamds", "Features Value Sequence List", 'ds.save(folder, types={"label": "int32"})',
          "Types are found from the values, unless they are given so."),
    Habit("streamds", "Image Audio", 'ds.decode("image", mode="RGB")', "For sounds, pass sampling_rate=."),
    Habit("Stream streamds", "class_encode_column ClassLabel", 'ds.save(folder, labels=["text"])'),
    Habit("Column", "names num_classes int2str str2int", "ds.label_names"),
    Habit("Column", "tolist to_list to_pylist index", 'list(ds["label"])'),
    Habit("Column", "shape dtype values numpy astype", 'ds["label"].to_numpy()'),
    Habit("count()", "*", 'ds["label"].value_counts()'),
    Habit("Stream", "data", "ds.to_arrow()"),
    Habit("Stream", "flatten", 'ds.column("translation.en")', "Verbs reach into records by such paths."),
    Habit("Stream", "unique", 'ds["label"].unique()'),
    Habit("Stream", "head", "ds.preview(5)"),
    Habit("Stream", "shard n_shards num_shards", "sds.Loader(ds.batch(32))",
          "A Loader splits the whole stream among ranks and workers by itself."),
    Habit("Stream", "iter", "ds.batch(32)"),
    Habit("Stream", "to_iterable_dataset flatten_indices", "ds", "Leave it out: every dataset streams."),
    Habit("select()", "indices", "ds[:100]",
          "select chooses columns. ds[numbers] takes any rows, and ds.permute(seed=0)[:100] a random sample."),
    Habit("Stream", "num_rows sort deduplicate train_test_split permute schema label_names", "stream.in_memory()",
          "That gives a Dataset, with rows by number. So do save(folder), and permute(seed=0) in place of shuffle."),
    Habit("sort()", "column_names by null_placement ascending", 'ds.sort("label", reverse=True)', "Nulls come last."),
    Habit("train_test_split()", "shuffle", "ds.train_test_split(test_size=0.1, seed=0)",
          "The rows are always drawn at random. To split without that, slice: ds[:-10], ds[-10:]."),
    Habit("train_test_split()", "stratify_by_column", 'ds.train_test_split(test_size=0.1, stratify="label")'),
    Habit("shuffle()", "*", "ds.shuffle(seed=42)", "For the size of the buffer, write buffer=."),
    Habit("shuffle()", "buffer_size", "ds.shuffle(buffer=10_000, seed=0)"),
    Habit("shuffle()", "generator random_state", "ds.shuffle(seed=0)"),
    Habit("take() skip()", "n", "ds.take(100)"),
    # Functions and formats.
    Habit("Stream", "set_transform with_transform", "ds.map(function, batched=True)",
          "It runs as rows are read, and gives a new dataset."),
    Habit("Stream", "set_format reset_format formatted_as", 'ds.with_format("torch")', "It gives a new dataset."),
    Habit("with_format()", "type columns output_all_columns device", 'ds.select("label").with_format("torch")'),
    Habit(_FUNCTIONS, "num_proc with_rank", "sds.Loader(ds.map(function), num_workers=2)"),
    Habit(_FUNCTIONS, "desc load_from_cache_file cache_file_name keep_in_memory writer_batch_size new_fingerprint",
          "ds.map(function).save(folder)", _NO_CACHE),
    Habit(_FUNCTIONS, "features", 'ds.map(function).save(folder, types={"label": "int32"})'),
    Habit(_FUNCTIONS, "input_columns", 'ds.filter(lambda row: test(row["text"]))', "A function gets the whole row."),
    Habit("filter() flat_map()", "batched batch_size with_indices fn_kwargs",
          'ds.filter(lambda row: test(row["text"]))', "filter and flat_map call their function with one row."),
    Habit("map_batches()", "batch_size remove_columns with_indices fn_kwargs",
          "ds.map(function, batched=True, batch_size=100)"),
    # Saving.
    Habit("Stream", "save_to_disk", "ds.save(folder)"),
    Habit("Stream", "to_parquet to_json to_csv push_to_hub", 'ds.export("rows.parquet")',
          "The name gives the format. To publish the file, upload it with huggingface_hub."),
    Habit("Stream", "to_list to_dict", "list(ds)"),
    Habit("Stream", "to_tf_dataset", "ds.batch(32).to_tf()"),
    # The tokenizer's call.
    Habit(_TOKENIZE, "padding", "ds.tokenize(tokenizer).batch(32)", "batch pads to its longest row, or to length=."),
    Habit(_TOKENIZE, "pad_to_multiple_of", "ds.tokenize(tokenizer).batch(32, multiple_of=8)"),
    Habit(_TOKENIZE, "padding_side", 'ds.tokenize(tokenizer).batch(32, side="left")'),
    Habit(_TOKENIZE, "return_tensors return_attention_mask batched", "sds.Loader(ds.tokenize(tokenizer).batch(32))",
          "Batches hold tensors and the attention mask."),
    Habit("tokenize()", "text_pair *", 'ds.tokenize(tokenizer, "text", pair="answer")'),
    Habit(_TOKENIZE, "text_target", 'ds.tokenize(tokenizer, "text", target="answer", style="seq2seq")'),
    Habit(_TOKENIZE, "stride return_overflowing_tokens", "ds.tokenize(tokenizer, max_length=384, overlap=128)"),
    Habit(_TOKENIZE, "return_offsets_mapping", "ds.tokenize(tokenizer, offsets=True)"),
    Habit(_TOKENIZE, "return_token_type_ids", "ds.tokenize(tokenizer, token_type_ids=True)"),
    Habit(_TOKENIZE, "is_split_into_words", 'ds.tokenize(tokenizer, "words", word_labels="tags")'),
    Habit(_TOKENIZE, "return_special_tokens_mask", "ds.tokenize(tokenizer).mask_tokens()"),
    Habit(_TOKENIZE, "return_length", 'ds.tokenize(tokenizer)["input_ids"].lengths()'),
    # DataLoader.
    Habit("Loader() batch()", "batch_size *", "sds.Loader(ds.batch(32))"),
    Habit("Loader() batch()", "shuffle sampler generator seed", "sds.Loader(ds.shuffle(seed=0).batch(32))"),
    Habit("Loader() batch()", "collate_fn", "sds.Loader(ds.batch(32, collate=function))"),
    Habit("Loader() batch()", "drop_last_batch", "ds.batch(32, drop_last=True)"),
    Habit("Loader()", "drop_last", "sds.Loader(ds.batch(32, drop_last=True))"),
    Habit("Loader()", "batch_sampler", "sds.Loader(ds.tokenize(tokenizer).batch(32, bucket=True))"),
    Habit("Loader()", "dataset prefetch_factor worker_init_fn in_order", "sds.Loader(ds.batch(32), num_workers=2)",
          "Workers read ahead by themselves, and keep the order."),
    Habit("Loader", "dataset batch_size sampler batch_sampler collate_fn", "len(sds.Loader(ds.batch(32)))",
          "A Loader counts steps. Rows and their order belong to its stream."),
    Habit("Stream", "state_dict load_state_dict set_epoch", "sds.Loader(ds).state_dict()",
          "The position belongs to the Loader."),
)
# fmt: on


def advice(owner: str, name: str) -> str | None:
    """The sentences that say what to write in place of an attribute or a keyword, if the table has it."""
    for habit in HABITS:
        if owner in habit.owners.split() and name in habit.names.split():
            return f"Write: {habit.line}" + (f"\n{habit.note}" if habit.note else "")
    return None


def unknown_name(owner: str, shown: str, name: str, known: Iterable[str]) -> UnknownName:
    """The error for an attribute that ``owner`` lacks. ``shown`` is what the user knows it as."""
    public = [each for each in known if not each.startswith("_")]
    return UnknownName(f"{shown} has no attribute {name!r}. {advice(owner, name) or suggest(name, public)}")


def missing_attribute(instance: object, owner: str, name: str) -> object:
    """The body of ``__getattr__``. Python also calls that when a property raises an AttributeError of its own."""
    kind = type(instance)
    if hasattr(kind, name):
        return object.__getattribute__(instance, name)
    raise unknown_name(owner, f"A {kind.__name__}", name, dir(kind))


def missing_from_package(name: str, known: Iterable[str], caller: str) -> NoReturn:
    """The body of the package's ``__getattr__``. ``caller`` names the function that asked."""
    error = unknown_name("streamds", "streamds", name, known)
    # For ``from streamds import name``, Python would replace an AttributeError by an ImportError without the advice.
    if caller == "_handle_fromlist" and advice("streamds", name):
        raise UnknownImport(str(error))
    raise error


class StreamType(type):
    """Gives the advice for names on the class too, such as ``Dataset.from_dict``."""

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(cls, name: str) -> NoReturn:
            raise unknown_name("Stream", cls.__name__, name, dir(cls))


class Splits(dict[str, Result]):
    """The dict that ``train_test_split`` gives. It has advice for those who take it for a ``DatasetDict``."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise unknown_name("Splits", "A dict of datasets", name, dir(dict))


def explain_arguments(function: Callable[Arguments, Result], name: str = "") -> Callable[Arguments, Result]:
    """Wraps a public function, so that a call that does not fit its signature says what to write."""

    @functools.wraps(function)
    def explained(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except TypeError:
            signature = inspect.signature(function)
            try:
                signature.bind(*arguments, **keywords)
            except TypeError as misfit:
                raise _unknown_argument(name or function.__name__, signature.parameters, keywords, misfit) from None
            raise

    return explained


def explain_methods(cls: Class) -> Class:
    """``explain_arguments`` for a class's constructor and all of its public methods."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
            setattr(cls, name, explain_arguments(member, cls.__name__ if name == "__init__" else name))
    return cls


def refuse_unknown(function: Callable[..., object], keywords: Collection[str], known: Collection[str]) -> None:
    """For a function that gathers keywords by ``**``, of which it takes only those that are ``known``."""
    if not set(keywords) <= set(known):
        *named, _ = inspect.signature(function).parameters
        raise _unknown_argument(function.__name__, [*named, *known], keywords, TypeError())


def _unknown_argument(
    name: str, parameters: Iterable[str], keywords: Iterable[str], misfit: TypeError
) -> UnknownArgument:
    known = [each for each in parameters if each != "self"]
    unknown = [keyword for keyword in keywords if keyword not in known]
    lines = [
        f"{name} has no argument {each!r}. {advice(f'{name}()', each) or suggest(each, known)}" for each in unknown
    ]
    instead = advice(f"{name}()", "*") if "too many" in str(misfit) else None
    takes = f"It takes: {', '.join(known) or 'no arguments'}."
    return UnknownArgument("\n".join(lines) or f"{name}: {misfit}. {instead or takes}")
