"""Finding a source's files, and reading records from them."""
