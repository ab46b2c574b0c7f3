"""Writing parts, shards, the ledger and the manifest."""
