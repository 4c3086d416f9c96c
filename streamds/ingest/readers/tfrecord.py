"""TFRecord files of ``tf.train.Example``, read without TensorFlow.

A record is its length, a checksum of that, its bytes, and a checksum of those. An Example holds only lists, and only
bytes for text; so a first pass finds the features that always have one value, and those that are always UTF-8.
"""

import struct
from collections.abc import Iterator
from functools import cache
from typing import Any

from streamds.errors import StreamdsError, needs_extra
from streamds.ingest.files import too_large
from streamds.ingest.readers.base import Reader, Report, Rows, from_dicts, gather

try:
    import google_crc32c
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
    from google.protobuf.message import DecodeError, Message
except ImportError:
    raise StreamdsError(needs_extra("Reading TFRecord files", "tfrecord")) from None

# The wire layout of Example, with a map spelled out as the list that it is. Field 2 is a SequenceExample's.
_DEFINITION = """
name: "example.proto" syntax: "proto2"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type: TYPE_MESSAGE type_name: ".Bytes" oneof_index: 0 }
  field { name: "floats" number: 2 type: TYPE_MESSAGE type_name: ".Floats" oneof_index: 0 }
  field { name: "integers" number: 3 type: TYPE_MESSAGE type_name: ".Integers" oneof_index: 0 } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_BYTES }
  field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" } }
message_type { name: "Features"
  field { name: "entries" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Entry" } }
message_type { name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" }
  field { name: "feature_lists" number: 2 type: TYPE_BYTES } }
"""
_READINGS = ("one text", "texts", "one value", "values")


class Examples(Reader):
    place_name = "record"

    def inspect(self) -> None:
        single: dict[str, bool] = {}
        binary = set()
        for record, _ in self._records():
            try:
                features = _features(record)
            except ValueError:
                continue  # It is reported when it is read.
            for name, values in features.items():
                single[name] = len(values) == 1 and single.get(name, True)
                if name not in binary and values and not (type(values[0]) is bytes and all(map(_is_text, values))):
                    binary.add(name)
        self.findings["readings"] = {
            name: [way for way in _READINGS if (one or "one" not in way) and not (name in binary and "text" in way)]
            for name, one in single.items()
        }

    def chunks(self) -> Iterator[tuple[list[bytes], int]]:
        return gather(self._records(), self.chunk_size)

    def _records(self) -> Iterator[tuple[bytes, int]]:
        """Each with its checksum still at its end."""
        with self.file.open() as stream:
            for place, header in enumerate(iter(lambda: stream.read(12), b""), 1):
                if header[8:] != _checksum(header[:8]):
                    raise StreamdsError(f"{self.locate(place)}: the file is damaged here, or is not a TFRecord file.")
                length = int.from_bytes(header[:8], "little")
                if length > self.options.row_limit:
                    raise StreamdsError(f"{self.locate(place)} {too_large(self.options.row_limit)}")
                if len(record := stream.read(length + 4)) < length + 4:
                    raise StreamdsError(f"{self.locate(place)}: the file is cut short. Copy it again.")
                yield record, length + 16

    def parse(self, chunk: list[bytes], report: Report) -> Iterator[Rows]:
        rows, places = [], []
        for place, record in zip(report.advance(len(chunk)), chunk, strict=True):
            try:
                features = sorted(_features(record).items())  # Writers put them in any order.
            except ValueError as error:
                report.reject(place, f"{error}.")
            else:
                rows.append({name: _read_as(values, self.findings["chosen"][name]) for name, values in features})
                places.append(place)
        return from_dicts(rows, places, report)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as the format prescribes."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


@cache
def _example_class() -> type[Message]:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_DEFINITION, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _features(record: bytes) -> dict[str, list[Any]]:
    data = record[:-4]
    if record[-4:] != _checksum(data):
        raise ValueError("it does not match its checksum")
    try:
        example = _example_class().FromString(data)
    except DecodeError:
        raise ValueError("it is not a tf.train.Example") from None
    if example.feature_lists or (data and not example.HasField("features")):
        raise ValueError("it is not a tf.train.Example, but perhaps a SequenceExample")
    features = {}
    for entry in example.features.entries:
        kind = entry.value.WhichOneof("kind")
        features[entry.key.decode()] = getattr(entry.value, kind).value[:] if kind else []
    return features


def _is_text(data: bytes) -> bool:
    try:
        return "\0" not in data.decode()  # Raw pixels and tensors are often valid UTF-8 by chance.
    except UnicodeDecodeError:
        return False


def _read_as(values: list[Any], reading: str) -> object:
    if "text" in reading:
        values = [value.decode() for value in values]
    return values[0] if "one" in reading else values
