"""A dataset's folder: its versions, its shards and its tables."""
