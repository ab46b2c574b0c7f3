"""The one way to list, read and publish files, over fsspec."""
