"""The output folder: its store, shards, manifest and versions, and the ways to read them."""
