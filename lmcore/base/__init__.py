"""Errors, hashing, the settings' base class and other helpers that every layer uses."""
