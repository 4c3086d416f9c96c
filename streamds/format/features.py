"""Hugging Face's features: what a column means beyond its Arrow type, such as a class label or an image.

``datasets`` writes them as JSON in a schema's metadata, and as YAML in a dataset card. Here a column's feature is that
JSON, as text.
"""

import json
import re
from collections.abc import Mapping, Sequence

import pyarrow as pa

# A feature that is made only of these says no more than the column's values.
_PLAIN = {"Value", "List", "LargeList", "Sequence", "Json"}
# Of a column of floats whose file wrote whole numbers without a fraction. Prompts then write them so too.
WHOLE_OR_FRACTION = '{"dtype": "float64", "id": "whole or fraction", "_type": "Value"}'
# Of labels that are the next tokens, by ``pack(shift=True)``.
SHIFTED = '{"feature": {"dtype": "int32", "_type": "Value"}, "id": "shifted", "_type": "List"}'


def features_of(schema: pa.Schema) -> dict[str, str]:
    """The features in a schema's metadata that say more than its types."""
    try:
        described = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return _telling({name: described[name] for name in schema.names if name in described})
    except (LookupError, ValueError, TypeError, RecursionError):
        return {}  # Metadata is a courtesy: the values are whole without it.


def features_in_card(listed: object) -> dict[str, str]:
    """Like ``features_of``, from the list under ``features`` in a dataset card."""
    try:
        described = _from_yaml(listed)
    except (LookupError, ValueError, TypeError, AttributeError):
        return {}
    return _telling(described) if isinstance(listed, list) else {}


def class_names(features: Mapping[str, str]) -> dict[str, list[str]]:
    """The class names of the columns that hold a label or a list of labels."""
    found = {}
    for name, text in features.items():
        match json.loads(text):
            case (
                {"_type": "ClassLabel", "names": [*names]}
                | {"_type": str(), "feature": {"_type": "ClassLabel", "names": [*names]}}
                | [{"_type": "ClassLabel", "names": [*names]}]
            ):
                found[name] = [str(label) for label in names]
    return found


def other_features(features: Mapping[str, str]) -> dict[str, str]:
    """The features that ``class_names`` does not cover, such as those of images and audio."""
    labels = class_names(features)
    return {name: text for name, text in features.items() if name not in labels}


def feature_metadata(
    schema: pa.Schema, labels: Mapping[str, Sequence[str]], features: Mapping[str, str]
) -> dict[bytes | str, bytes | str] | None:
    """Class names and other features, as metadata for ``schema`` that ``datasets`` understands."""
    described = {name: json.loads(features[name]) for name in schema.names if name in features}
    for name in schema.names:
        if name in labels:
            label = {"names": list(labels[name]), "_type": "ClassLabel"}
            is_list = pa.types.is_list(schema.field(name).type)
            described[name] = {"feature": label, "_type": "List"} if is_list else label
    return {"huggingface": json.dumps({"info": {"features": described}})} if described else None


def _telling(described: Mapping[str, object]) -> dict[str, str]:
    texts = {name: json.dumps(feature) for name, feature in described.items()}
    return {name: text for name, text in texts.items() if set(re.findall(r'"_type": "(\w+)"', text)) - _PLAIN}


def _from_yaml(spec: object) -> dict[str, object]:
    if isinstance(spec, list):
        return {str(field["name"]): _from_yaml({key: field[key] for key in field if key != "name"}) for field in spec}
    if spec in ("image", "audio", "video", "pdf", "json"):
        return {"_type": str(spec).title()}
    if not isinstance(spec, dict):
        return {"dtype": str(spec), "_type": "Value"}
    kind, inner = next(iter(spec.items())) if spec else ("dtype", None)
    if kind in ("dtype", "struct"):
        return _from_yaml(inner)
    if kind == "sequence" and isinstance(inner, list):  # A sequence of records is stored as a record of lists.
        return {name: {"feature": field, "_type": "List"} for name, field in _from_yaml(inner).items()}
    if kind in ("list", "large_list", "sequence"):
        return {"feature": _from_yaml(inner), "_type": "List"}
    options = {**inner} if isinstance(inner, dict) else {}
    if isinstance(names := options.get("names"), dict):
        options["names"] = [str(names[number]) for number in sorted(names, key=int)]
    return options | {"_type": kind.title().replace("_", "")}
