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
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from queue import Empty, LifoQueue
from typing import Any, NamedTuple

from lmcore.base import stopping
from lmcore.base.errors import LmcoreError, UnavailableError
from lmcore.sources.extraction.failures import TOO_SLOW, Damaged, NoText

PAGE_SECONDS, DOCUMENT_SECONDS = 10, 120
CHILD = "lmcore.sources.extraction.child"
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
        self._lock = threading.Lock()
        self._children: dict[
            Future[Any], subprocess.Popen[bytes] | None
        ] = {}  # of the calls that are still wanted

    def submit(self, call: Call) -> Future[Any]:
        """Start a call. Its result is the function's, or else a NoText or a Damaged."""
        future: Future[Any] = Future()
        self._children[future] = None
        self._threads.submit(self._run, call, future)
        return future

    def abandon(self, future: Future[Any]) -> None:
        with self._lock:
            if child := self._children.pop(future, None):
                child.kill()

    def result(self, future: Future[Any]) -> Any:
        """Wait for a call, unless the work is told to stop."""
        try:
            while wait([future], 0.2).not_done:
                stopping.check()
        except BaseException:
            self.abandon(future)
            raise
        return future.result()

    def _run(self, call: Call, future: Future[Any]) -> None:
        try:
            future.set_result(self._answer(call, future))
        except Exception as error:
            future.set_exception(error)
        finally:
            self._children.pop(future, None)

    def _answer(self, call: Call, future: Future[Any]) -> Any:
        while True:
            with self._lock:
                if future not in self._children:
                    return None
                child = self._children[future] = self._take_child()
            assert child.stdin and child.stdout
            try:
                pickle.dump(tuple(call), child.stdin)
                child.stdin.flush()
                answer = pickle.load(child.stdout)
            except (BrokenPipeError, EOFError, pickle.UnpicklingError):
                if status := _reap(child):
                    return _failure(status)
                continue  # it had just been idle for too long
            with self._lock:
                was_abandoned = self._children.pop(future, None) is None
            if was_abandoned:
                return _reap(child)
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
            [sys.executable, "-P", "-m", CHILD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # libraries quote the document in their complaints
            env=os.environ
            | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": _python_path()},
            process_group=0,  # Ctrl-C is for the parent to handle
        )


@functools.cache
def pool_of(size: int) -> Pool:
    """Return the pool that this process's jobs share."""
    return Pool(size)


os.register_at_fork(after_in_child=pool_of.cache_clear)


def _python_path() -> str:
    """Return where this process finds modules, which its script may have added to."""
    return os.pathsep.join(filter(None, sys.path))


def _reap(child: subprocess.Popen[bytes]) -> int:
    with suppress(BrokenPipeError), child:  # which closes its pipes
        pass
    return child.wait()


def _failure(status: int) -> NoText | Damaged:
    if -status == signal.SIGPROF:
        return NoText(TOO_SLOW)
    if -status in CRASHES:
        return Damaged("it crashed the parser, so it is damaged or needs over 4 GiB of memory")
    if status > 0:
        raise LmcoreError(f"A process that extracts text failed. `python -m {CHILD}` may show why.")
    # That says nothing about the file, and must not be cached as if it did.
    raise UnavailableError(f"A process that extracts text was ended from outside (status {status}).")
