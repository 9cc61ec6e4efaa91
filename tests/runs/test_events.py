"""Events cross a pipe as JSON, which is also what `python -m lmcore.training.worker` prints."""

import io

from lmcore.runs.events import ErrorEvent, NoteEvent, SourceScore, StepEvent, json_line
from lmcore.training.processes import _read_events

STEP = {"step": 1, "loss": 0.1, "lr": 1e-6, "grad_norm": 2.0, "tokens_per_second": 9}


def test_events_survive_the_pipe_and_other_output_is_skipped():
    events = [
        StepEvent(**STEP),
        StepEvent(**STEP, validation_loss=0.3, validation={"a": SourceScore(loss=0.3, bits_per_byte=None)}),
        NoteEvent(text="two\nlines"),
        ErrorEvent(text="a name that is not UTF-8: \udcff", status=1, errno=5),
    ]
    assert list(_read_events(io.BytesIO(b'a warning\n{"a": 1}\n'.join(map(json_line, events))))) == events


def test_only_fields_that_apply_are_printed():
    start = b'{"event": "step", "step": 1, "loss": 0.1, "lr": 1e-06, "grad_norm": 2.0, "tokens_per_second": 9'
    assert json_line(StepEvent(**STEP)) == start + b"}\n"
    nothing_held_out = StepEvent(**STEP, validation={})
    assert json_line(nothing_held_out) == start + b', "validation_loss": null, "validation": {}}\n'
    assert json_line(ErrorEvent(text="no", status=2)) == b'{"event": "error", "text": "no", "status": 2}\n'
