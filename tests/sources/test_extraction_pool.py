"""The child processes that extract text."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from lmcore.base.errors import UnavailableError
from lmcore.sources.extraction.failures import Damaged, NoText
from lmcore.sources.extraction.pool import Call, Pool

from support import wait_for, write_jsonl, write_recipe

SMALL = Call("pages:main_text", (b"<p>Hello</p>", "utf-8"), 60)
LARGE = Call("pages:main_text", (b"<p>Hello, <b>you</b></p>" * 1_000_000, "utf-8"), 600)


def test_a_slow_file_is_dropped_and_the_next_is_read():
    pool = Pool(1)
    slow, quick = pool.submit(LARGE._replace(seconds=0.05)), pool.submit(SMALL)
    assert isinstance(slow.result(), NoText) and str(slow.result()) == "too_slow"
    assert quick.result() == "Hello"


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGKILL])
def test_a_crash_is_the_files_fault_and_a_kill_is_not(number):
    pool, before = Pool(1), set(psutil.Process().children())
    future = pool.submit(LARGE)
    (child,) = wait_for(lambda: set(psutil.Process().children()) - before)
    os.kill(child.pid, number)
    if number == signal.SIGKILL:
        assert isinstance(future.exception(), UnavailableError)
    else:
        assert isinstance(future.result(), Damaged)


def test_a_script_with_no_main_guard_works_and_other_formats_load_no_extractor(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", ["One", "Two"])
    recipe = write_recipe(tmp_path, split={"validation": 0})
    script = f"""
import pathlib, sys, lmcore, psutil
print("start")
prepare = lambda: lmcore.prepare({str(recipe)!r})["dataset"]["documents"]["kept"]
print(prepare(), len(psutil.Process().children()))
pathlib.Path({str(tmp_path / "data/b.html")!r}).write_text("<p>Three</p>")
print(prepare(), [name for name in ("trafilatura", "pypdfium2", "py3langid", "dulwich") if name in sys.modules])
"""
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["start", "2 0", "3 []"], done.stderr
