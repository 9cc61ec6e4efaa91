"""The device that a model runs on."""

import gc

import torch

from lmcore.base.errors import InputError


def device_kind(name: str) -> str:
    """Return the type of the named device, without using it. `auto` is the best one that this machine has."""
    if name != "auto":
        return name.partition(":")[0]
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def choose_device(name: str) -> torch.device:
    """Return the named device, after checking that it works."""
    if name == "auto":
        name = device_kind(name)
    try:
        device = torch.empty(0, device=name).device
        if device.type == "cuda":
            torch.cuda.set_device(device)  # a checkpoint holds the current device's random state
        return device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"The device {name!r} cannot be used here ({cause}). Try auto or cpu.") from None


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. On a CPU, torch reports that as a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def release_memory(device: torch.device) -> None:
    """Free the models that are no longer used. A trainer's parts refer to one another, so they linger."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
