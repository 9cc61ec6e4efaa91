"""The trainer takes any parts that keep the contracts, with no language model, dataset or DDP among them."""

import copy
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import NamedTuple

import pytest
import torch
from torch import nn

from lmcore.recipe import load_recipe
from lmcore.runs.choosing import next_run
from lmcore.runs.events import StartEvent, StepEvent
from lmcore.storage.opening import open_store
from lmcore.training.loop import TrainingLoop
from lmcore.training.parallelism import DataParallel
from lmcore.training.process_group import ProcessGroup
from lmcore.training.trainer import Trainer

from support import write_recipe


class Points(NamedTuple):
    x: torch.Tensor

    def to(self, device):
        return self

    def count_targets(self):
        return len(self.x)

    count_tokens = count_targets


class Sines:
    """Each micro-batch is one point."""

    def __init__(self):
        self.steps = 30
        self.epochs = {"line": 1.0}

    def training(self, first, count):
        return [Points(torch.tensor([[float(number)]]).sin()) for number in range(first, first + count)]

    def validation(self):
        yield "line", Points(torch.tensor([[-1.0], [1.0]]))

    def bits_per_byte(self, source, loss):
        return None


class Tripling:
    """Fits y = 3x. Like GradCache, it takes the loss of the whole step before any micro-batch's gradients."""

    def __init__(self, model):
        self.module = model

    def backward(self, module, batches, targets, parallelism):
        x = torch.cat([batch.x for batch in batches])
        y = module(x).detach().requires_grad_()
        loss = (y - 3 * x).square().sum() / targets
        *earlier, last = zip(batches, torch.autograd.grad(loss, y)[0].split(1), strict=True)
        with parallelism.no_sync():
            for batch, grad in earlier:
                module(batch.x).backward(grad)
        module(last[0].x).backward(last[1])
        return loss.item()

    def validation_loss(self, batch):
        return (self.module(batch.x) - 3 * batch.x).square().sum().item()


class Recording(DataParallel):
    """Notes how the module is run, and takes until it is made to wait to finish a checkpoint."""

    def __init__(self):
        super().__init__(ProcessGroup(torch.device("cpu")))
        self.mode = "sync"
        self.passes = set()
        self.pending = []

    def wrap(self, module):
        wrapper = nn.Sequential(module)
        wrapper.register_forward_hook(lambda *_: self.passes.add(("wrapped", self.mode)))
        module.register_forward_hook(lambda *_: self.passes.add(("module", self.mode)))
        return wrapper

    @contextmanager
    def no_sync(self):
        self.mode = "no_sync"
        yield
        self.mode = "sync"

    def clip_gradients(self, parameters, max_norm):
        return 42.0

    def save_checkpoint(self, run, state, on_saved):
        assert not self.pending
        self.pending.append(partial(super().save_checkpoint, run, copy.deepcopy(state), on_saved))

    def finish_saving(self, wait):
        if wait and self.pending:
            self.pending.pop()()


def test_a_toy_objective_and_parallelism_train_and_resume(tmp_path, monkeypatch):
    # Plotting takes longer than these runs.
    monkeypatch.setattr("lmcore.training.metrics.plot", lambda rows: b"")
    settings = {"batch_size": 4, "checkpoint_every": 5}
    recipe = load_recipe(write_recipe(tmp_path, train=settings, optimizer={"lr": 0.3}))
    events = []

    def train(name, killed_at=None):
        def listen(event):
            events.append(event)
            if isinstance(event, StepEvent) and event.step == killed_at:
                raise KeyboardInterrupt

        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        parallelism = Recording()
        run = next_run(open_store(tmp_path / name), "no dataset", {})
        trainer = Trainer(recipe, model, Sines(), Tripling(model), parallelism)
        outcome = TrainingLoop(trainer, run, listen).train(1, peak_speed=1000)
        assert run.checkpoints()[-1] == 30
        return outcome, model.weight.item(), parallelism.passes

    unbroken, slope, passes = train("unbroken")
    assert passes == {(runner, mode) for runner in ("wrapped", "module") for mode in ("sync", "no_sync")}
    steps = [event for event in events if isinstance(event, StepEvent)]
    assert {step.grad_norm for step in steps} == {42.0}
    assert slope == pytest.approx(3, abs=0.5)
    assert unbroken.validation_loss == pytest.approx((slope - 3) ** 2)
    assert unbroken.utilization == pytest.approx(median(step.tokens_per_second for step in steps) / 1000)

    with pytest.raises(KeyboardInterrupt):
        train("resumed", killed_at=12)  # while the checkpoint of step 10 is still being saved
    assert train("resumed")[1] == slope
    assert [event.resumed_from for event in events if isinstance(event, StartEvent)] == [None, None, 5]
