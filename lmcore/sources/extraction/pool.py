"""Child processes that run extractors, which hold the GIL and may hang or crash on a bad file.

multiprocessing will not do: it runs a user's script again in each child, cannot start from a Dask worker, and
cannot end one call that takes too long.
"""

import functools
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from queue import Empty, LifoQueue
from typing import Any, NamedTuple

from lmcore.base import stopping
from lmcore.base.errors import LmcoreError, UnavailableError
from lmcore.sources.extraction.failures import TOO_SLOW, Damaged, NoText

PAGE_SECONDS, DOCUMENT_SECONDS = 10, 120
CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)


class Call(NamedTuple):
    function: str  # as module:name, in this package
    arguments: tuple[Any, ...]
    seconds: float  # of processor time


class Pool:
    """Starts up to `size` children as calls come. They end by themselves once they are idle."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._threads = ThreadPoolExecutor(size, "extraction")
        self._idle: LifoQueue[subprocess.Popen[bytes]] = LifoQueue()
        self._busy: dict[int, subprocess.Popen[bytes]] = {}  # by the id of the call

    def submit(self, call: Call) -> Future[Any]:
        """Start a call. Its result is the function's, or else a NoText or a Damaged."""
        return self._threads.submit(self._run, call)

    def abandon(self, call: Call, future: Future[Any]) -> None:
        if not future.cancel() and (child := self._busy.get(id(call))):
            child.kill()

    def result(self, call: Call, future: Future[Any]) -> Any:
        """Wait for a call, unless the work is told to stop."""
        try:
            while wait([future], 0.2).not_done:
                stopping.check()
        except BaseException:
            self.abandon(call, future)
            raise
        return future.result()

    def _run(self, call: Call) -> Any:
        while True:
            child = self._busy[id(call)] = self._take_child()
            assert child.stdin and child.stdout
            try:
                pickle.dump(tuple(call), child.stdin)
                child.stdin.flush()
                answer = pickle.load(child.stdout)
            except (BrokenPipeError, EOFError, pickle.UnpicklingError):
                if status := _reap(child):
                    return _failure(status)
                continue  # it had just been idle for too long
            finally:
                del self._busy[id(call)]
            self._idle.put(child)
            if isinstance(answer, ImportError):
                raise LmcoreError(f"A library for this format does not load: {answer}. Install lmcore again.")
            return answer

    def _take_child(self) -> subprocess.Popen[bytes]:
        with suppress(Empty):
            while (child := self._idle.get_nowait()).poll() is not None:
                _reap(child)
            return child
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "lmcore.sources.extraction.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # libraries quote the document in their complaints
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            process_group=0,  # Ctrl-C is for the parent to handle
        )


@functools.cache
def pool_of(size: int) -> Pool:
    """Return the pool that this process's jobs share."""
    return Pool(size)


os.register_at_fork(after_in_child=pool_of.cache_clear)


def _reap(child: subprocess.Popen[bytes]) -> int:
    with suppress(BrokenPipeError), child:  # which closes its pipes
        pass
    return child.wait()


def _failure(status: int) -> NoText | Damaged:
    if -status == signal.SIGPROF:
        return NoText(TOO_SLOW)
    if -status in CRASHES:
        return Damaged("it crashed the parser, so it is damaged or needs over 4 GiB of memory")
    # That says nothing about the file, and must not be cached as if it did.
    raise UnavailableError(f"A process that extracts text was ended from outside (status {status}).")
