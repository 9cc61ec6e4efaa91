"""A run's folder, without any training."""

import subprocess
import sys

from lmcore.runs.choosing import next_run
from lmcore.storage.opening import open_store


def test_pruning_keeps_the_last_and_the_best_checkpoints_but_no_later_one(tmp_path):
    run = next_run(open_store(tmp_path), "dataset", {})
    for step in range(1, 7):
        run.store.write(run.checkpoint_name(step), b"", scratch=run.scratch)
    run.prune_checkpoints(step=5, keep=2, best_step=2)
    assert run.checkpoints() == [2, 4, 5]


def test_deciding_on_a_run_and_tracing_it_do_not_load_torch():
    code = "import sys, lmcore.commands.trace, lmcore.commands.train; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
