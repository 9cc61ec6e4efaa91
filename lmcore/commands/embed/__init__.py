"""`lmcore embed`, `lmcore.embed` and `lmcore.Embedder`: vectors for files, and for items in memory."""
