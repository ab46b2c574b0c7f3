"""Other tools' formats: one Layout for each, which names a shard's files and writes them. Nothing here needs Beam."""

from tokenmill.exports.datatrove import Datatrove
from tokenmill.exports.golf_audit import AuditedParameterGolf
from tokenmill.exports.hugging_face import HuggingFace
from tokenmill.exports.layout import Layout
from tokenmill.exports.llmc import Llmc
from tokenmill.exports.megatron import Megatron
from tokenmill.exports.olmo import Olmo

LAYOUTS: dict[str, type[Layout]] = {
    "megatron": Megatron,
    "llmc": Llmc,
    "parameter-golf": AuditedParameterGolf,
    "datatrove": Datatrove,
    "olmo": Olmo,
    "hf": HuggingFace,
}
