"""The steps of the export graph, under the names by which tests/runners/test_dataflow.py imports them."""

from tokenmill.pipelines.exporting.graph import _begin, _finish, _Target, _write

__all__ = ["_Target", "_begin", "_finish", "_write"]
