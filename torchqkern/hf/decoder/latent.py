"""DeepSeek's latent attention, straight from the compressed rows of a QuantCache.

transformers expands every cached position into each head's key and value, at every step. But those
are linear in the latent c, with kv_b_proj holding K and V for each head:

    q . (K c) = (K^T q) . c            sum of p * (V c) = V (sum of p * c)

So all heads attend to one KV head, whose key is c with the turned features, and whose value is c.
The DeepSeek-V2 paper calls this absorbing the two matrices.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torchqkern.hf._attention import NAME, attention_forward
from torchqkern.hf._cache import QuantCache
from torchqkern.nn import QuantLinear
from torchqkern.nn._override import Override


def _turned(x: Tensor, angles: Any, is_interleaved: bool) -> Tensor:
    """x: (batch, length, heads, width). V2's angles are complex, and V3's a cosine and a sine."""
    if isinstance(angles, Tensor):
        cos, sin = torch.view_as_real(angles)[:, :, None].unbind(-1)
    else:
        cos, sin = (each[:, :, None, : x.shape[-1] // 2] for each in angles)
    a, b = x.float().unflatten(-1, (-1, 2)).unbind(-1) if is_interleaved else x.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def _matrix(projection: Any, latents: Tensor) -> Any:
    """What it multiplies by, with any adapter, and whole if it is sharded."""
    is_bare = not (projection._forward_hooks or projection._forward_pre_hooks)
    if is_bare and type(projection) in (nn.Linear, QuantLinear):
        weight = projection.weight
        return weight.dequantize() if isinstance(projection, QuantLinear) else weight
    return projection(torch.eye(latents.shape[-1], dtype=latents.dtype, device=latents.device)).T


class LatentForward(Override):
    """Such an attention module's `forward`. With another cache, or none, it is the stock one."""

    name = "forward"

    def __call__(self, *args: Any, **options: Any) -> Any:
        is_ours = self.owner().config._attn_implementation == NAME
        if is_ours and isinstance(options.get("cache"), QuantCache):
            return self._absorbed(**self.__signature__.bind(*args, **options).arguments)
        return self.original(*args, **options)

    def _absorbed(
        self,
        hidden_states: Tensor,
        position_embeddings: Any,
        cache: QuantCache,
        attention_mask: Tensor | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, None]:
        m, x, options = self.owner(), hidden_states, kwargs or {}
        plain, turned = m.qk_nope_head_dim, m.qk_rope_head_dim
        query = m.q_proj(x) if m.q_lora_rank is None else m.q_b_proj(m.q_a_layernorm(m.q_a_proj(x)))
        query, query_turned = query.unflatten(-1, (-1, plain + turned)).split([plain, turned], -1)
        latent, key_turned = m.kv_a_proj_with_mqa(x).split([m.kv_lora_rank, turned], -1)
        latent = m.kv_a_layernorm(latent)[:, :, None]
        both = torch.cat([query_turned, key_turned[:, :, None]], 2)
        both = _turned(both, position_embeddings, getattr(m.config, "rope_interleave", True))

        matrices = _matrix(m.kv_b_proj, latent).unflatten(0, (-1, plain + m.v_head_dim))
        query = torch.einsum("blhp,hpr->blhr", query, matrices[:, :plain])
        query = torch.cat([query, both[:, :, :-1]], -1).transpose(1, 2)
        key = torch.cat([latent, both[:, :, -1:]], -1).transpose(1, 2)
        key, value = cache.update(key, latent.transpose(1, 2), m.layer_idx, kwargs=options)
        dropout = m.attention_dropout if m.training else 0.0
        y, _ = attention_forward(
            m, query, key, value, attention_mask, dropout, m.scaling, **options
        )
        return m.o_proj(torch.einsum("blhr,hvr->blhv", y, matrices[:, plain:]).flatten(2)), None
