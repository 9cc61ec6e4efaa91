"""Optimizers, with each parameter's decay and rate decided by its role."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lmcore.base.errors import InputError
from lmcore.base.settings import parse_section
from lmcore.models.experts import is_of_experts
from lmcore.runs.settings import (
    DEFAULT_PEAK_LR,
    FINE_TUNING_PEAK_LR,
    OptimizerSettings,
    SchedulerSettings,
    lr_for_peak,
)
from lmcore.training.muon import Muon
from lmcore.training.precision import uses_bfloat16

NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)  # the only ones whose weights can be matrices


def build_optimizer(
    model: nn.Module, config: Mapping[str, Any] | None = None, experts_as_matrices: bool = True
) -> torch.optim.Optimizer:
    """Return the optimizer that `config` describes: a recipe, or any mapping with its `optimizer` section.

    Muon takes each expert's weights as a matrix. The checkpoints of earlier runs have them in AdamW's groups.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"build_optimizer takes the model itself, but got a {type(model).__name__}.")
    config = config or {}
    settings = parse_section(OptimizerSettings, config, "optimizer")
    default_peak = FINE_TUNING_PEAK_LR if (config.get("model") or {}).get("path") else DEFAULT_PEAK_LR
    schedule = parse_section(SchedulerSettings, config, "scheduler")
    lr = settings.lr or lr_for_peak(default_peak, schedule, (config.get("train") or {}).get("steps"))

    groups: list[dict[str, Any]] = []
    for role, parameters in _by_role(model, settings, experts_as_matrices).items():
        explicit_lr = settings.embedding_lr if role == "embedding" else settings.lr
        groups.append(
            {
                "params": parameters,
                "role": role,
                "lr": explicit_lr or lr,
                "weight_decay": 0.0 if role == "no_decay" else settings.weight_decay,
                # With no rate given, a schedule that is chosen later may rescale this one.
                "default": None if explicit_lr else (lr, default_peak),
            }
        )
    if not groups:
        raise ValueError("The model has no parameter that requires a gradient.")
    if settings.type == "adafactor":
        # torch's Adafactor scales lr by each parameter's size, so the same lr would learn 50 times slower.
        from transformers.optimization import Adafactor

        return Adafactor(groups, lr=lr, scale_parameter=False, relative_step=False)
    fused = all(
        p.device.type in ("cpu", "cuda") and p.is_floating_point() for g in groups for p in g["params"]
    )
    optimizer_class = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "muon": Muon}[settings.type]
    optimizer = optimizer_class(groups, lr, settings.betas, settings.eps, settings.weight_decay, fused=fused)
    if isinstance(optimizer, Muon):
        precision = (config.get("train") or {}).get("precision", "auto")
        count = sum(parameter.numel() for parameter in model.parameters())
        optimizer.in_bfloat16 = uses_bfloat16(precision, count, groups[0]["params"][0].device)
    return optimizer


def _by_role(
    model: nn.Module, settings: OptimizerSettings, experts_as_matrices: bool
) -> dict[str, list[nn.Parameter]]:
    embeddings: set[nn.Parameter] = set()
    undecayed: set[nn.Parameter] = set()
    for module in model.modules():
        parameters = set(module.parameters(recurse=False))
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            embeddings |= parameters
        elif isinstance(module, NORMS):
            undecayed |= parameters
        elif not isinstance(module, nn.Linear | nn.Conv1d):
            # A gain or a bias may be stored as (1, 1, width), to broadcast.
            undecayed |= {p for p in parameters if p.ndim == 3 and p.shape[:2] == (1, 1)}
        if isinstance(bias := getattr(module, "bias", None), nn.Parameter):
            undecayed.add(bias)

    head = _head_parameters(model, embeddings)
    roles: dict[str, list[nn.Parameter]] = {"matrix": [], "decay": [], "no_decay": [], "embedding": []}
    for name, parameter in model.named_parameters():  # gives a tied parameter once
        if not parameter.requires_grad:
            continue
        if parameter.ndim < 2 or parameter in undecayed:
            roles["no_decay"].append(parameter)
        elif parameter in embeddings:
            roles["embedding" if settings.embedding_lr else "decay"].append(parameter)
        else:
            is_matrix = parameter.ndim == 2 or (experts_as_matrices and is_of_experts(name, parameter))
            hidden_matrix = settings.type == "muon" and is_matrix and parameter not in head
            roles["matrix" if hidden_matrix else "decay"].append(parameter)
    return {role: parameters for role, parameters in roles.items() if parameters}


def _head_parameters(model: Any, embeddings: set[nn.Parameter]) -> set[nn.Parameter]:
    """Return those of the head that the model names, or of a last linear layer with a row for each embedding."""
    if hasattr(model, "get_output_embeddings") and (head := model.get_output_embeddings()) is not None:
        return set(head.parameters())
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    if linears and linears[-1].out_features in map(len, embeddings):
        return set(linears[-1].parameters())
    return set()
