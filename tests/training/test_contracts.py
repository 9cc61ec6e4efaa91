"""The trainer takes any parts that keep the contracts, with no language model, dataset or DDP among them."""

import copy
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
from torch import nn

from lmcore.recipe import load_recipe
from lmcore.runs.choosing import next_run
from lmcore.runs.events import StartEvent, StepEvent
from lmcore.storage.opening import open_store
from lmcore.training.checkpoints import Progress
from lmcore.training.loop import TrainingLoop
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


class Recording:
    """Notes how the module is run, and keeps checkpoints in a format of its own."""

    group = ProcessGroup(torch.device("cpu"))

    def __init__(self, checkpoints):
        self.checkpoints = checkpoints
        self.mode = "sync"
        self.passes = set()

    def wrap(self, module):
        wrapper = nn.Sequential(module)
        wrapper.register_forward_hook(lambda *_: self.passes.add(("wrapped", self.mode)))
        module.register_forward_hook(lambda *_: self.passes.add(("module", self.mode)))
        return wrapper

    @contextmanager
    def _in_mode(self, mode):
        self.mode = mode
        yield
        self.mode = "sync"

    def no_sync(self):
        return self._in_mode("no_sync")

    def unsharded(self):
        return self._in_mode("unsharded")

    def clip_gradients(self, parameters, max_norm):
        return 42.0

    def save_checkpoint(self, run, state):
        saved = [part.state_dict() for part in (state.model, state.optimizer, state.scheduler)]
        self.checkpoints[state.progress.step] = copy.deepcopy((saved, vars(state.progress)))
        run.store.write(run.checkpoint_name(state.progress.step), b"", scratch=run.scratch)

    def load_checkpoint(self, run, step, state, weights_only=False):
        (model, optimizer, scheduler), progress = copy.deepcopy(self.checkpoints[step])
        state.model.load_state_dict(model)
        if not weights_only:
            state.optimizer.load_state_dict(optimizer)
            state.scheduler.load_state_dict(scheduler)
            state.progress = Progress(**progress)
        return True


def test_a_toy_objective_and_parallelism_train_resume_and_save(tmp_path, monkeypatch):
    # Plotting takes longer than these runs.
    monkeypatch.setattr("lmcore.training.metrics.plot", lambda rows: b"")
    settings = {"batch_size": 4, "checkpoint_every": 5}
    recipe = load_recipe(write_recipe(tmp_path, train=settings, optimizer={"lr": 0.3}))
    checkpoints, events = {}, []

    def train(name, killed_at=None):
        def listen(event):
            events.append(event)
            if isinstance(event, StepEvent) and event.step == killed_at:
                raise KeyboardInterrupt

        def save_model(folder):
            folder.mkdir()
            (folder / "slope").write_text(f"{parallelism.mode} {model.weight.item()}")

        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        parallelism = Recording(checkpoints)
        run = next_run(open_store(tmp_path / name), "no dataset", {})
        trainer = Trainer(recipe, model, Sines(), Tripling(model), parallelism)
        TrainingLoop(trainer, run, listen).train(1, save_model)
        return run, parallelism

    unbroken, parallelism = train("unbroken")
    assert parallelism.passes == {
        *((runner, mode) for runner in ("wrapped", "module") for mode in ("sync", "no_sync")),
        ("module", "unsharded"),
    }
    assert {event.grad_norm for event in events if isinstance(event, StepEvent)} == {42.0}
    mode, slope = unbroken.store.read(f"{unbroken.model_folder}/slope").split()
    assert (mode, float(slope)) == (b"unsharded", pytest.approx(3, abs=0.5))
    assert unbroken.record.outcome.validation_loss == pytest.approx((float(slope) - 3) ** 2)

    with pytest.raises(KeyboardInterrupt):
        train("resumed", killed_at=12)
    resumed, _ = train("resumed")
    assert [event.resumed_from for event in events if isinstance(event, StartEvent)] == [None, None, 10]
    assert resumed.record.outcome == unbroken.record.outcome
