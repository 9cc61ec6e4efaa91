import copy
import math

import pytest
import torch
from torch import nn

from lmcore import InverseSqrtScheduler, build_optimizer, build_scheduler


class Misnamed(nn.Module):
    """Every name suggests another role than the parameter has."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)
        self.norm_bias_projection = nn.Linear(4, 4)
        self.dense = nn.LayerNorm([2, 4])
        self.gain = nn.Parameter(torch.ones(1, 1, 4))
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.head = nn.Linear(4, 10, bias=False)
        self.head.weight = self.table.weight


def settings_by_name(model, optimizer):
    names = {parameter: name for name, parameter in model.named_parameters()}
    values = [(names[p], (g["lr"], g["weight_decay"])) for g in optimizer.param_groups for p in g["params"]]
    assert len(values) == len(dict(values))
    return dict(values)


def rates(config, steps, count):
    optimizer = build_optimizer(nn.Linear(2, 2), config)
    scheduler = build_scheduler(optimizer, config, steps)
    values = []
    for _ in range(count):
        values.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return values


@pytest.mark.parametrize("kind", ["adam", "adamw", "adafactor"])
def test_decay_and_rates_follow_roles(kind):
    model = Misnamed()
    config = {"optimizer": {"type": kind, "lr": "3e-4", "embedding_lr": 0.01, "weight_decay": 0.1}}
    optimizer = build_optimizer(model, config)
    assert type(optimizer).__name__.lower() == kind
    assert settings_by_name(model, optimizer) == {
        "table.weight": (0.01, 0.1),
        "norm_bias_projection.weight": (3e-4, 0.1),
        "norm_bias_projection.bias": (3e-4, 0),
        "dense.weight": (3e-4, 0),
        "dense.bias": (3e-4, 0),
        "gain": (3e-4, 0),
    }


@pytest.mark.parametrize("kind", ["adam", "adamw", "adafactor"])
def test_lr_is_the_size_of_a_step_for_every_optimizer(kind):
    model = nn.Linear(4, 4, bias=False)
    nn.init.constant_(model.weight, 0.02)
    optimizer = build_optimizer(model, {"optimizer": {"type": kind, "lr": 1e-3, "weight_decay": 0}})
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    assert torch.allclose(model.weight, torch.full((4, 4), 0.019), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "quarter"), [("linear", 0.75), ("cosine_with_warmup", (1 + math.sqrt(0.5)) / 2)]
)
def test_warm_up_then_decay_to_min_lr_and_stay(kind, quarter):
    values = rates(
        {"optimizer": {"lr": 1}, "scheduler": {"type": kind, "warmup_steps": 4, "min_lr": 0.1}}, 12, 20
    )
    assert values[:4] == [0.25, 0.5, 0.75, 1]
    assert values[5] == pytest.approx(0.1 + 0.9 * quarter)
    assert values[10] > 0.1
    assert values[11:] == [0.1] * 9


def test_default_warmup_is_a_tenth_of_a_short_run():
    values = rates({}, 100, 100)
    assert (values.index(max(values)), max(values), values[-1]) == (9, pytest.approx(3e-4), 1e-6)


@pytest.mark.parametrize("kind", ["linear", "cosine_with_warmup"])
def test_decaying_schedules_do_not_guess_the_steps(kind):
    with pytest.raises(ValueError, match="num_training_steps"):
        rates({"scheduler": {"type": kind}}, None, 1)


def test_inverse_sqrt_follows_its_formula():
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters(), lr=2.0)
    scheduler = InverseSqrtScheduler(optimizer, warmup_steps=9)
    for step in range(1, 30):
        assert scheduler.get_last_lr() == [pytest.approx(2 * min(step**-0.5, step * 9**-1.5))]
        optimizer.step()
        scheduler.step()
    assert scheduler.peak_lr(100) == pytest.approx(2 / 3)


@pytest.mark.parametrize("warmup", [{}, {"warmup_steps": 25}])
def test_inverse_sqrt_with_no_lr_peaks_at_the_default(warmup):
    assert max(rates({"scheduler": {"type": "inverse_sqrt", **warmup}}, 100, 100)) == pytest.approx(3e-4)


def test_unknown_types_list_the_known_ones():
    with pytest.raises(ValueError, match="adam, adamw, adafactor"):
        build_optimizer(nn.Linear(2, 2), {"optimizer": {"type": "lion"}})
    with pytest.raises(ValueError, match="cosine_with_warmup, linear, inverse_sqrt"):
        rates({"scheduler": {"type": "step"}}, 10, 1)


@pytest.mark.parametrize(
    "config", [{"type": "adam", "lr": 0.1}, {"optimiser": {}}, {"optimizer": {"lr": True}}]
)
def test_misplaced_settings_are_not_ignored(config):
    with pytest.raises(ValueError):
        build_optimizer(nn.Linear(2, 2), config)


def test_a_rate_set_by_hand_is_kept():
    optimizer = build_optimizer(nn.Linear(2, 2))
    optimizer.param_groups[0]["lr"] = 0.01
    assert build_scheduler(optimizer, {}, 100).peak_lr(100) == pytest.approx(0.01)


def test_wsd_holds_the_rate_and_then_decays():
    config = {"optimizer": {"lr": 1}, "scheduler": {"type": "wsd", "warmup_steps": 2, "min_lr": 0}}
    assert rates(config, 20, 21) == [0.5, *[1] * 15, 0.75, 0.5, 0.25, 0, 0]


def test_muon_steps_as_torchs_muon_and_adamw_do():
    torch.manual_seed(0)
    ours = nn.Sequential(
        nn.Embedding(9, 8), nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4), nn.Linear(4, 9)
    )
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    matrices = [theirs[1].weight, theirs[3].weight]
    others = [p for p in theirs.parameters() if p not in set(matrices)]
    optimizers = [
        build_optimizer(ours, {"optimizer": {"type": "muon", "lr": 0.01, "weight_decay": 0}}),
        torch.optim.Muon(matrices, 0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 0.01, (0.9, 0.98), weight_decay=0),
    ]
    for _ in range(3):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = other.grad = torch.randn_like(mine)
        for optimizer in optimizers:
            optimizer.step()
    for mine, other, first in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        assert (mine - other).norm() < 0.05 * (other - first).norm()  # torch's iterates in bfloat16
