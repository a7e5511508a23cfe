"""Attention. Pickled models name this module, so the class can never move."""

from torch import Tensor, nn

from torchqkern._kv.attention import check_dropout, logit_options, scaled_dot_product_attention
from torchqkern._kv.checks import integer
from torchqkern._weights.tensor import check_plain


class Attention(nn.Module):
    """scaled_dot_product_attention with its options held. It drops out only in training mode.

    `sinks`, one logit for each query head, becomes a parameter.
    """

    def __init__(
        self,
        *,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        softcap: float | None = None,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        super().__init__()
        logit_options(1, scale, softcap)
        check_dropout(dropout_p)
        self.dropout_p, self.is_causal, self.enable_gqa = dropout_p, is_causal, enable_gqa
        self.scale, self.softcap = scale, softcap
        self.window = None if window is None else integer(window, "window", 1)
        if sinks is not None:
            check_plain(sinks, "sinks")
            if sinks.dim() != 1 or not sinks.is_floating_point():
                raise ValueError(
                    f"sinks must be floats of shape (heads,), got {sinks.dtype} of shape "
                    f"{tuple(sinks.shape)}"
                )
        self.sinks: nn.Parameter | None
        is_ready = sinks is None or isinstance(sinks, nn.Parameter)
        self.register_parameter("sinks", sinks if is_ready else nn.Parameter(sinks))  # type: ignore[arg-type]

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None
    ) -> Tensor:
        return scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask,
            self.dropout_p if self.training else 0.0,
            self.is_causal,
            self.scale,
            self.enable_gqa,
            softcap=self.softcap,
            window=self.window,
            sinks=self.sinks,
        )

    def extra_repr(self) -> str:
        names = "dropout_p", "is_causal", "scale", "enable_gqa", "softcap", "window"
        shown = [f"{name}={getattr(self, name)}" for name in names if getattr(self, name)]
        return ", ".join(shown + ([] if self.sinks is None else [f"sinks={len(self.sinks)}"]))
