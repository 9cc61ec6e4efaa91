"""Training in several processes on this machine."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lmcore import stopping
from lmcore.cores import available_cores
from lmcore.errors import InputError, LmcoreError
from lmcore.recipe import Recipe


def train_in_processes(recipe: Recipe, report: Callable[[dict[str, Any]], None]) -> None:
    processes = recipe.train.processes
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    defaults = {"OMP_NUM_THREADS": str(max(1, available_cores() // processes))}
    defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        # A copy, so that an edit to the recipe cannot reach some processes and not others.
        copy = Path(folder, "recipe.yaml")
        copy.write_text(recipe.model_dump_json(exclude_unset=True, exclude={"profiles"}), encoding="utf-8")
        python = [sys.executable, "-P", "-m"]
        command = [*python, "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={processes}", "--no-python"]
        command += [*python, "lmcore.training.worker", str(copy), "--stop-with-input"]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        errors = []
        # In a session of their own, since torchrun would answer Ctrl-C by killing workers that are saving.
        with (
            stopping.deferring_signals(),
            subprocess.Popen(
                command, env=defaults | dict(os.environ), start_new_session=True, **pipes
            ) as child,
        ):
            threading.Thread(target=_pass_on_stop, args=[child], daemon=True).start()
            for line in child.stdout or ():
                if line.startswith(b'{"event": "error"'):
                    errors.append(json.loads(line))
                elif line.startswith(b'{"event"'):
                    report(json.loads(line))
        if errors:
            raise (InputError if errors[0]["status"] == InputError.exit_status else LmcoreError)(
                errors[0]["text"]
            )
        if child.returncode:
            log.seek(0)
            said = log.read()
            killed = re.search(r"\((SIGKILL|SIGSEGV|SIGBUS)\)|Signal \d+ \((SIGKILL)\)", said)
            errors_said = [line.strip()[:300] for line in said.splitlines() if "Error" in line]
            cause = (
                f"it got {killed[1] or killed[2]}, perhaps for lack of memory"
                if killed
                else "".join(errors_said[:1])
            )
            raise LmcoreError(
                f"A training process failed: {cause}. The same command resumes from the last checkpoint."
            )


def _pass_on_stop(child: subprocess.Popen) -> None:
    while child.returncode is None:
        if stopping.requested.wait(0.2) and child.stdin:
            child.stdin.close()
            return
