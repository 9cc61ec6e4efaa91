"""Loading, building and running tokenizers."""
