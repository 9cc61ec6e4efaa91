"""Whether a model keeps packed documents apart, and each token from later ones. Only running it shows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

LENGTH = 4  # of each document that is tried


class Leaks(NamedTuple):
    sees_later_tokens: bool
    sees_earlier_documents: bool


@torch.no_grad()
def find_leaks(outputs: Callable[[np.ndarray], torch.Tensor], vocab_size: int) -> Leaks:
    """Change all but the first token of the second of three documents, and watch the other tokens.

    `outputs` takes their ids, shaped (3, LENGTH), and returns a row for each token of the three laid end to end.
    """
    ids = np.random.default_rng(0).integers(vocab_size, size=(3, LENGTH))
    ids %= min(vocab_size, 200)  # below any control token that a vision model would act on
    changed_ids = ids.copy()
    changed_ids[1, 1:] = (ids[1, 1:] + 1) % vocab_size
    change = (outputs(ids) - outputs(changed_ids)).abs().amax(1).view(3, LENGTH)
    moved = change > 1e-4 * change[1].max()
    return Leaks(bool(moved[0].any() or moved[1, 0]), bool(moved[2].any()))
