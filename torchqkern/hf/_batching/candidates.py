"""Cuts logits down to top-k's candidates before transformers samples from them.

It sorts and draws over the whole vocabulary, which on a CPU takes as long as a small model's step.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

_BLIND_TO_IDS = (TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)
_TIES = 16


def candidates(scores: Tensor, processors: Sequence[Any]) -> Tensor | None:
    """Ids, (requests, few), outside of which the processors leave no chance; or None for all."""
    cuts = [each for each in processors if type(each) is not TemperatureLogitsWarper]
    if not (scores.is_cpu and cuts and type(cuts[0]) is TopKLogitsWarper):
        return None
    if (count := cuts[0].top_k) >= scores.shape[1] or any(
        type(each) not in _BLIND_TO_IDS for each in cuts
    ):
        return None
    best, ids = scores.topk(min(2 * count + _TIES, scores.shape[1]))
    # Top-k keeps all that tie with its last, and those must not reach past these.
    return ids if (best[:, -1] < best[:, count - 1]).all() else None
