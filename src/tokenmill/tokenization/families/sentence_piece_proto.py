"""A SentencePiece model as a message that can be edited.

The library's own protobuf classes need a newer runtime than Beam allows. This declares the few fields of
sentencepiece_model.proto that tokenmill uses, and the others pass through unchanged.
"""

from functools import cache
from typing import Any

from tokenmill.schemas.errors import InputError

MODEL = "tokenizer.model"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
"""Types of pieces."""
BPE = 2
"""A type of model."""

_SCHEMA = """
name: "model.proto"
message_type {
  name: "Piece"
  field { name: "piece" number: 1 type: TYPE_STRING }
  field { name: "score" number: 2 type: TYPE_FLOAT }
  field { name: "type" number: 3 type: TYPE_INT32 default_value: "1" }
}
message_type {
  name: "Trainer"
  field { name: "model_type" number: 3 type: TYPE_INT32 default_value: "1" }
  field { name: "treat_whitespace_as_suffix" number: 24 type: TYPE_BOOL }
  field { name: "byte_fallback" number: 35 type: TYPE_BOOL }
  field { name: "bos_piece" number: 46 type: TYPE_STRING default_value: "<s>" }
  field { name: "eos_piece" number: 47 type: TYPE_STRING default_value: "</s>" }
}
message_type {
  name: "Normalizer"
  field { name: "precompiled_charsmap" number: 2 type: TYPE_BYTES }
  field { name: "add_dummy_prefix" number: 3 type: TYPE_BOOL default_value: "true" }
  field { name: "remove_extra_whitespaces" number: 4 type: TYPE_BOOL default_value: "true" }
  field { name: "escape_whitespaces" number: 5 type: TYPE_BOOL default_value: "true" }
}
message_type {
  name: "Model"
  field { name: "pieces" number: 1 type: TYPE_MESSAGE type_name: ".Piece" label: LABEL_REPEATED }
  field { name: "trainer_spec" number: 2 type: TYPE_MESSAGE type_name: ".Trainer" }
  field { name: "normalizer_spec" number: 3 type: TYPE_MESSAGE type_name: ".Normalizer" }
}
"""


@cache
def _model_class() -> Any:
    from google.protobuf import descriptor_pb2, message_factory, text_format

    return message_factory.GetMessages([text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())])["Model"]


def parse_model(data: bytes) -> Any:
    """Return a model's message, or raise an InputError if the data is none."""
    from google.protobuf.message import DecodeError

    try:
        return _model_class().FromString(data)
    except DecodeError:
        raise InputError("the SentencePiece model is cut short or damaged. Download or save it again.") from None
