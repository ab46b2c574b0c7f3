"""Other tools' formats: one Layout for each, which names a shard's files and writes them. Nothing here needs Beam."""

from tokenmill.exports.layout import Layout
from tokenmill.schemas.registry import EXPORT_FORMATS, Registry

LAYOUTS: Registry[type[Layout]] = EXPORT_FORMATS
"""Each format's Layout, by name. A new one is registered in schemas/registry.py."""
