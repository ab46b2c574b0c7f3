"""Imported by each Beam worker as it starts (`--beam_plugin`). Dataflow has no other way to set up its workers."""

from tokenmill.schemas.threads import limit_threads

limit_threads()
