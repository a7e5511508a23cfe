"""The attention function of attn_implementation="torchqkern"."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from torchqkern._kv.attention import attend, logit_options
from torchqkern.hf._cache import Planned
from torchqkern.hf._mask import Pattern, create_mask, pattern_of

NAME = "torchqkern"

# Arguments by which a few models change the result, and that the kernel has no counterpart for.
_UNSUPPORTED = {"block_indices": "block-sparse attention", "sinks": "a sink for each token"}


def planned_window(pattern: Pattern) -> int:
    """A recorded step's mask can say no more than this."""
    if pattern.visible is not None or pattern.causal != "lower_right":
        raise NotImplementedError(
            "a recorded step takes causal masks and sliding windows, and this model has another"
        )
    return pattern.window or 0


def attend_planned(
    query: Tensor, keys: Planned, value: Tensor, pattern: Pattern, *logits: Any
) -> Tensor:
    """`logits` are the scale, the softcap and the sinks."""
    step, rows, key = keys
    rows.check(key, value)
    options = logit_options(query.shape[-1], *logits)
    return step.run(rows, query, key, value, options, planned_window(pattern))


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | Planned,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **model_arguments: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, positions, head_dim), and gives (batch, positions, heads, head_dim).

    A mask says all there is to say about what is visible; `is_causal` and `sliding_window` speak
    only when there is none.
    """
    for name, what in _UNSUPPORTED.items():
        if model_arguments.get(name) is not None:
            raise NotImplementedError(
                f'{type(module).__name__} needs {what}, which attn_implementation="{NAME}" lacks; '
                'load this model with attn_implementation="eager"'
            )
    if model_arguments.get("output_attentions"):
        warnings.warn(
            f'attn_implementation="{NAME}" gives no attention weights; "eager" does', stacklevel=2
        )
    if attention_mask is not None:
        mask, causal, window = pattern_of(attention_mask)
    elif getattr(module, "is_causal", False) if is_causal is None else is_causal:
        mask, causal, window = Pattern(None, "lower_right", sliding_window)
    else:
        mask, causal, window = Pattern(None)
    if position_bias is not None:
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, position_bias, -math.inf)
        else:
            mask = position_bias if mask is None else position_bias + mask
    if isinstance(key, Planned):
        pattern = Pattern(mask, causal, window)
        output = attend_planned(query, key, value, pattern, scaling, softcap, s_aux)
    else:
        options = dropout, causal, scaling, True, softcap, window, s_aux
        output = attend(query, key, value, mask, *options)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, create_mask)
