"""A child process of the pool. It answers pickled calls on its standard input, until that closes or stays silent."""

import logging
import os
import pickle
import pkgutil
import resource
import select
import signal
import warnings
from contextlib import suppress
from typing import Any

from lmcore.sources.extraction.failures import OVERSIZE, Damaged, NoText

IDLE_SECONDS = 10  # so that no child holds memory through the training that follows
MAX_MEMORY_BYTES = 4 << 30


def main() -> None:
    calls, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library that prints must not garble the answers
    logging.disable()
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold the document
    with suppress(ValueError):  # the limit is lower already, or this is macOS
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    while select.select([calls], [], [], IDLE_SECONDS)[0] and calls.peek(1):
        pickle.dump(_answer(*pickle.load(calls)), answers)
        answers.flush()


def _answer(name: str, arguments: tuple[Any, ...], seconds: float) -> Any:
    try:
        function = pkgutil.resolve_name(f"{__package__}.{name}")
    except ImportError as error:
        return error
    # This counts processor time, so a busy machine drops no more than an idle one. Its signal ends the process.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return function(*arguments)
    except (NoText, Damaged) as failure:
        return failure
    except (MemoryError, RecursionError):
        return NoText(OVERSIZE)
    except BaseException as error:  # parsers have no common error, and a panic in Rust is not an Exception
        return Damaged(f"it is damaged or cut short, or is not what its name says ({type(error).__name__})")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()
