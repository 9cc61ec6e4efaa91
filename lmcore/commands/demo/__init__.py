"""The data and recipes of `lmcore demo`."""
