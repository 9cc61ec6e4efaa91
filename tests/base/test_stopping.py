import signal
import subprocess
import sys

from lmcore.base.stopping import heeding_one_sigterm

# Sends another SIGTERM from each line that the first one's handler runs.
SCRIPT = """
import signal, sys
from lmcore.base import stopping

def trace(frame, event, argument):
    signal.raise_signal(signal.SIGTERM)
    return trace

signal.signal(signal.SIGTERM, lambda *_: print("delivered"))
with stopping.deferring_signals():
    sys.settrace(trace)
    signal.raise_signal(signal.SIGTERM)
    sys.settrace(None)
    print(stopping.requested.is_set())
"""


def test_a_signal_that_arrives_while_another_is_handled_does_not_deadlock():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=10)
    assert done.stdout.split() == ["True", "delivered"]


def test_a_second_sigterm_does_not_cut_the_winding_up_short():
    handled = []
    original = signal.signal(signal.SIGTERM, lambda *_: handled.append(True))
    try:
        with heeding_one_sigterm():
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, original)
    assert handled == [True]
