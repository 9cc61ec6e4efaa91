"""Choosing the store for an output. Code outside storage/ works the same with either kind."""

import os

from lmcore.base.errors import InputError
from lmcore.base.urls import is_url
from lmcore.storage.object_store import ObjectStore
from lmcore.storage.store import Store


def open_store(root: str | os.PathLike[str], kind: str = "output") -> Store:
    return ObjectStore(str(root), kind) if is_url(str(root)) else Store(root, kind)


def open_output(root: str) -> Store:
    """Return the store of an output that exists, for a command that must not make one or act on another folder."""
    store = open_store(root)
    if not store.is_ours():
        raise InputError(f"{root} is not an lmcore output.")
    return store
