"""Templates kept in files."""

import json
import os
import tomllib
from collections.abc import Mapping
from functools import partial

from streamds.errors import StreamdsError
from streamds.storage import filesystem, redact

SUFFIXES = (".toml", ".yaml", ".yml", ".json")  # Of the files that ``parse_file`` reads.


def suffix_of(path: str) -> str:
    return os.path.splitext(path.partition("?")[0] if "://" in path else path)[1].lower()


def read_text(path: str | os.PathLike, storage_options: Mapping[str, object] | None, kind: str = "template") -> str:
    try:
        return read_bytes(path, storage_options, kind).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise StreamdsError(f"Cannot read the {kind} file {redact(os.fspath(path))}: it is not UTF-8.") from None


def read_bytes(path: str | os.PathLike, storage_options: Mapping[str, object] | None, kind: str) -> bytes:
    files, name = filesystem(os.fspath(path), storage_options)
    try:
        return files.cat_file(name)
    except Exception as error:  # Each filesystem has errors of its own, and their texts may quote credentials.
        reason = "there is no such file" if isinstance(error, FileNotFoundError) else type(error).__name__
        raise StreamdsError(f"Cannot read the {kind} file {redact(os.fspath(path))}: {reason}.") from None


def read_template(path: str | os.PathLike, storage_options: Mapping[str, object] | None = None) -> str:
    """A file that is one template. The line ending that editors put last is not part of it."""
    return read_text(path, storage_options).removesuffix("\n").removesuffix("\r")


def read_templates(
    path: str | os.PathLike, *, storage_options: Mapping[str, object] | None = None
) -> dict[str, str | list[str]]:
    """The fields for ``prompt``, from a TOML, YAML or JSON file at a path or URL.

    The file maps each field to a template or a list of them, or lists variants, each with the same fields::

        [[templates]]
        input = "Is this review positive? {{ sentence }}"
        target = "{{ ['no', 'yes'][label] }}"

    A PromptSource ``templates.yaml`` gives the fields ``input`` and ``target``, and ``answer_choices`` if it has any.

    >>> reviews.prompt(**sds.read_templates("sentiment.toml"))  # doctest: +SKIP
    """
    from streamds.text.templates import promptsource  # It loads Jinja, which ``import streamds`` must not.

    where, suffix = redact(os.fspath(path)), suffix_of(os.fspath(path))
    if suffix not in SUFFIXES:
        raise StreamdsError(
            f"read_templates reads .toml, .yaml and .json files, not {where}. "
            "For a file that is one template, pass its pathlib.Path as a field of prompt."
        )
    content = parse_file(read_text(path, storage_options), suffix, where)
    if isinstance(content, dict) and promptsource.is_collection(content):
        return promptsource.fields_of(content["templates"], where)
    if isinstance(content, dict) and list(content) == ["templates"]:
        content = content["templates"]
    if isinstance(content, list) and content and all(isinstance(variant, dict) for variant in content):
        for number, variant in enumerate(content, 1):
            if variant.keys() != content[0].keys():
                raise StreamdsError(
                    f"Template {number} in {where} has the fields {list(variant)}, but the first has "
                    f"{list(content[0])}. Give them all the same fields."
                )
        content = {name: [variant[name] for variant in content] for name in content[0]}
    if not isinstance(content, dict) or not content:
        raise StreamdsError(f"{where} must map field names to templates, or list variants under 'templates'.")
    for name, value in content.items():
        for template in value if isinstance(value, list) else [value]:
            if not isinstance(template, str):
                raise StreamdsError(f"The field {name!r} in {where} holds {template!r}. Put each template in quotes.")
    return content


def parse_file(text: str, suffix: str, where: str) -> object:
    """The contents of a TOML, JSON or YAML file. ``where`` names it in errors."""
    import yaml

    class YamlLoader(yaml.SafeLoader):
        """It reads PromptSource's records, which have tags of their own, as dicts."""

    for tag in ("!Template", "!TemplateMetadata"):
        YamlLoader.add_constructor(tag, YamlLoader.construct_yaml_map)
    parse = {".toml": tomllib.loads, ".json": json.loads}.get(suffix, partial(yaml.load, Loader=YamlLoader))
    try:
        return parse(text)
    except (ValueError, yaml.YAMLError) as error:
        raise StreamdsError(f"{where} is not valid {suffix[1:].upper()}: {error}") from error
