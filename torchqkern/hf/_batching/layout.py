"""What a model's layers cache, and whether its requests can share a step at all."""

import sys
from typing import Any, NamedTuple

import torch

from torchqkern._formats import KV_DTYPES
from torchqkern._kv.encoding import Encoding, Rotate
from torchqkern.hf._attention import NAME
from torchqkern.hf._cache import QuantCache
from torchqkern.hf._long_rope import switch_of

FULL, SLIDING = "full_attention", "sliding_attention"
_SAMPLE_TOKENS, _SAMPLE_SPAN = 64, 2048


class Settings(NamedTuple):
    """The arguments of `batching`. A format of None is the model's dtype."""

    key_format: str | None = None
    value_format: str | None = None
    max_bytes: int | None = None
    rotate: Rotate = None

    def formats(self, dtype: torch.dtype) -> tuple[str, str]:
        own = next((name for name, kind in KV_DTYPES.items() if kind == dtype), "f32")
        return self.key_format or own, self.value_format or own


class LayerLayout(NamedTuple):
    encodings: tuple[Encoding, Encoding]
    kv_heads: int
    window: int | None


def context_of(model: Any) -> int:
    """The most tokens of a request. Past this, some RoPEs would change for the whole batch."""
    trained = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(filter(None, (trained, switch_of(model.config), sys.maxsize)))


def check_model(model: Any) -> None:
    config = model.config.get_text_config()
    others = set(getattr(config, "layer_types", None) or ()) - {FULL, SLIDING}
    if model.config._attn_implementation != NAME:
        reason = (
            f'it has attn_implementation="{model.config._attn_implementation}"; call '
            "torchqkern.hf.optimize_ on it"
        )
    elif config.is_encoder_decoder:
        reason = "it has an encoder; use generate"
    elif QuantCache(model.config).states:
        reason = "some of its layers keep a recurrent state, which blocks cannot hold; use generate"
    elif others:
        reason = f"it has layers of {', '.join(sorted(others))}; use generate"
    elif any("_own_heads" in vars(module) for module in model.modules()):
        reason = "it is sharded, and each rank would make batches of its own; use generate"
    else:
        return
    raise NotImplementedError(f"this {config.model_type} model cannot be batched, since {reason}")


@torch.inference_mode()
def layout_of(model: Any, settings: Settings) -> dict[int, LayerLayout]:
    """By each layer's index, from a pass over made-up tokens.

    Those also fix the balance of quantized keys, so that no request's results depend on another's.
    """
    formats = settings.formats(model.dtype)
    cache = QuantCache(model.config, *formats, rotate=settings.rotate)
    span = min(context_of(model), _SAMPLE_SPAN)
    count = 1 if formats[0] in KV_DTYPES else min(_SAMPLE_TOKENS, span)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    generator = torch.Generator("cpu").manual_seed(0)
    ids = torch.randint(vocabulary, (1, count), generator=generator, device="cpu").to(model.device)
    positions = torch.arange(count, device=model.device)[None] * (span // count)
    model.get_decoder()(input_ids=ids, position_ids=positions, cache=cache, use_cache=True)
    return {
        index: LayerLayout((rows.keys, rows.values), rows.pool.kv_heads, rows.window)
        for index, layer in enumerate(cache.layers)
        if (rows := getattr(layer, "rows", None)) is not None
    }
