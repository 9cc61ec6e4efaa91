"""Transformers models: building, adapting, saving and sampling from them."""
