"""The errors that a program may catch."""

from lmcore.base.errors import BusyError, DamagedError, InputError, LmcoreError, UnavailableError

__all__ = ["BusyError", "DamagedError", "InputError", "LmcoreError", "UnavailableError"]
