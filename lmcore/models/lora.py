"""LoRA adapters that fit the recipe's own base model, however many runs have built on one another.

A run with a parent starts from the parent's merged model. It unmerges as many of the parent adapter's ranks as it
trains, and leaves the rest merged. The adapter that it saves holds both parts.
"""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lmcore.runs.run import ADAPTER_WEIGHTS, Run
from lmcore.storage.store import Store

# In the metadata of an adapter that includes its ancestors'. One without it fits its parent's merged model.
INCLUDES_PARENTS = "lmcore_includes_parents"
A_KEY, B_KEY = ".lora_A.weight", ".lora_B.weight"
KEY_PREFIX = "base_model.model."
CACHED_REVISION = re.compile(r"/snapshots/([0-9a-f]{40})$")


class Factors(NamedTuple):
    """A change of `b @ a` to one layer's weight."""

    a: torch.Tensor  # (rank, inputs)
    b: torch.Tensor  # (outputs, rank)

    def ranks(self, index: slice | torch.Tensor) -> "Factors":
        return Factors(self.a[index], self.b[:, index])


@dataclass
class Inherited:
    """What earlier LoRA runs changed in the model that a run starts from."""

    factors: dict[str, Factors] = field(default_factory=dict)  # by layer
    on_run: str | None = None  # the run whose model they apply to; None for the recipe's model
    revision: str | None = None  # of the hub model that they were trained on


def inherited_by(run: Run) -> Inherited:
    """Return the sum of the adapters of a run's ancestors, back to one that has none or includes the rest."""
    inherited = Inherited(revision=run.revision)
    parent, name = run.record.started_from, f"{run.start_folder}/adapter"
    while parent:
        if ADAPTER_WEIGHTS not in run.store.names(name):
            inherited.on_run = parent
            break
        folder = Path(run.store.fetch(name))
        config = json.loads((folder / "adapter_config.json").read_bytes())
        earlier = _factors(load_file(folder / ADAPTER_WEIGHTS), config["lora_alpha"] / config["r"])
        inherited.factors = _stack(earlier, inherited.factors)
        if match := CACHED_REVISION.search(config["base_model_name_or_path"] or ""):
            inherited.revision = match[1]
        if includes_parents(folder):
            inherited.on_run = _metadata(folder).get("on_run")
            inherited.revision = config["revision"]
            break
        if not (parent_run := Run.load(run.store, parent)):
            inherited.on_run = parent
            break
        parent, name = parent_run.record.started_from, f"{parent_run.start_folder}/adapter"
    return inherited


def includes_parents(adapter: Path) -> bool:
    """Return whether there is an adapter in this folder, and it holds all that its ancestors learned too."""
    return ADAPTER_WEIGHTS in Store(adapter).names("") and INCLUDES_PARENTS in _metadata(adapter)


def _metadata(adapter: Path) -> dict[str, str]:
    with safe_open(adapter / ADAPTER_WEIGHTS, "pt") as file:
        return file.metadata() or {}


def _factors(state: dict[str, torch.Tensor], scale: float) -> dict[str, Factors]:
    factors = {}
    for key, a in state.items():
        if key.endswith(A_KEY):
            layer = key.removeprefix(KEY_PREFIX).removesuffix(A_KEY)
            factors[layer] = Factors(a.cpu(), state[key.replace(A_KEY, B_KEY)].cpu() * scale)
    return factors


def _stack(first: dict[str, Factors], second: dict[str, Factors]) -> dict[str, Factors]:
    """Return the sum of two changes. Ranks that change nothing are left out, as padding could never learn."""
    stacked = {}
    for layer in first | second:
        parts = [change[layer] for change in (first, second) if layer in change]
        both = Factors(torch.cat([part.a for part in parts]), torch.cat([part.b for part in parts], 1))
        stacked[layer] = both.ranks(both.b.any(0))
    return stacked


class Lora:
    """peft's wrapper around a model, with the inherited changes that stay merged in its frozen weights."""

    def __init__(self, wrapper: Any, inherited: Inherited, base: str | None) -> None:
        self.wrapper = wrapper
        self.base = base  # the recipe's model.path
        self.merged = replace(inherited, factors=dict(inherited.factors))
        self.config = wrapper.peft_config["default"]
        self.scale = self.config.lora_alpha / self.config.r

    @property
    def fits_base(self) -> bool:
        """Whether an adapter can be saved. None leads from `base` to a descendant of a fully trained model."""
        return not (self.base and self.merged.on_run)

    @torch.no_grad()
    def unmerge_inherited(self) -> None:
        """Move inherited ranks out of the frozen weights and into the trained ones. The model computes the same."""
        for name, layer in self.wrapper.get_base_model().named_modules():
            if name in self.merged.factors and hasattr(layer, "lora_A"):
                factors = self.merged.factors[name]
                taken = factors.ranks(slice(-self.config.r, None))
                self.merged.factors[name] = factors.ranks(slice(-self.config.r))
                layer.lora_A["default"].weight[: len(taken.a)] = taken.a
                layer.lora_B["default"].weight[:, : len(taken.a)] = taken.b / self.scale
                layer.get_base_layer().weight -= layer.get_delta_weight("default")

    def save(self, folder: Path) -> None:
        """Write an adapter in PEFT's format."""
        import peft

        trained = peft.get_peft_model_state_dict(self.wrapper, save_embedding_layers=False)
        factors = _stack(self.merged.factors, _factors(trained, self.scale))
        rank = max(self.config.r, *(len(a) for a, _ in factors.values()))
        state = {}
        for layer, (a, b) in factors.items():
            state[KEY_PREFIX + layer + A_KEY] = F.pad(a, (0, 0, rank - len(a), 0)).contiguous()
            state[KEY_PREFIX + layer + B_KEY] = F.pad(b / self.scale, (rank - len(a), 0)).contiguous()
        metadata = {"format": "pt", INCLUDES_PARENTS: "true"}
        if self.merged.on_run:
            metadata["on_run"] = self.merged.on_run
        folder.mkdir(parents=True)
        save_file(state, folder / ADAPTER_WEIGHTS, metadata)

        config = replace(
            self.config,
            r=rank,
            lora_alpha=self.config.lora_alpha if rank == self.config.r else self.scale * rank,
            target_modules=sorted(factors),
            base_model_name_or_path=self.base,
            revision=self.merged.revision,
            inference_mode=True,
        )
        model_class = type(self.wrapper.get_base_model())
        mapping = {"base_model_class": model_class.__name__, "parent_library": model_class.__module__}
        config.save_pretrained(folder, auto_mapping_dict=mapping)
        (folder / "README.md").write_text(self._model_card(), encoding="utf-8")

    def _model_card(self) -> str:
        header = "library_name: peft\ntags: [lora]\n"
        if self.merged.revision:  # the hub refuses a card whose base_model is not one of its names
            header += f"base_model: {self.base}\n"
            fits = f"{self.base} at revision {self.merged.revision}"
        elif self.merged.on_run:
            fits = f"the model of run {self.merged.on_run}"
        else:
            fits = self.base or "the random weights that its run began with"
        return f"---\n{header}---\n\nA LoRA adapter for {fits}.\n"
