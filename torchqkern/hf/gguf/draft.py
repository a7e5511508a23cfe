"""Checks a GGUF file before it is written, by reading its plan as `load_gguf` would."""

import copy
import dataclasses
import fnmatch
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from gguf import GGUFValue
from transformers import AutoModelForCausalLM, PreTrainedConfig

from torchqkern._gguf import GgufFile, Stored
from torchqkern._gguf.writing import Planned

# Options of a config that change no logit, or only through others or through the weights' shapes.
_IDLE = (
    *("*dropout*", "*_pdrop", "initializer_range", "use_cache", "*_token_id", "pretraining_tp"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "num_mtp_layers"),
    *("*intermediate_size*", "block_*", "head_dim", "*_bias", "tie_word_embeddings"),
    *("max_window_layers", "use_sliding_window", "full_attn_idxs", "no_rope_layer_interval"),
    *("decoder_sparse_step", "mlp_only_layers", "vocab_size*", "rope_parameters"),
)


def _plain(value: Any) -> Any:
    if isinstance(value, GGUFValue):
        return _plain(value.value)
    if isinstance(value, list) and value and isinstance(value[0], bytes):
        return list(map(_plain, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class Draft(GgufFile):
    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, Planned]) -> None:
        self.path = Path("its GGUF file")
        self.metadata = {key: _plain(value) for key, value in metadata.items()}
        self.tensors = {name: tensor.info for name, tensor in tensors.items()}
        self._planned = tensors

    def read(self, name: str) -> Stored:
        """Only FP32 tensors are read for a config."""
        values = self._planned[name].make().detach().to("cpu", torch.float32)
        return Stored(self.tensors[name].type, values.contiguous().view(torch.uint8))


def skeleton(config: PreTrainedConfig) -> Any:
    """The float model of this config, on the meta device."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager")


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6)
    return bool(one == other)


def _options(config: Any) -> dict[str, Any]:
    """Those that matter, less what only some other choice would read."""
    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    values = vars(config)
    options = {
        name: values[name]
        for name in {field.name for field in dataclasses.fields(config)} - inherited
        if name in values and not any(fnmatch.fnmatch(name, pattern) for pattern in _IDLE)
    }
    if "sliding_attention" not in (options.get("layer_types") or ["sliding_attention"]):
        options.pop("sliding_window", None)
    if options.get("topk_method") == "greedy" or options.get("n_group") in (None, 1):
        for name in ("topk_method", "n_group", "topk_group"):
            options.pop(name, None)
    if options.get("use_bidirectional_attention") in (False, "vision"):
        options["use_bidirectional_attention"] = None
    if "no_rope_layers" in options:
        options["no_rope_layers"] = options["no_rope_layers"][: config.num_hidden_layers]
    return options


def _angles(model: Any) -> list[torch.Tensor]:
    """RoPE has several spellings, so its frequencies and magnitudes are compared."""
    with torch.device("cpu"):
        rotary = type(model.model.rotary_emb)(model.config)
    values = dict(rotary.named_buffers())
    values |= {k: torch.tensor(float(v)) for k, v in vars(rotary).items() if k.endswith("scaling")}
    return [values[name].float() for name in sorted(values) if "original" not in name]


def difference(model: Any, reloaded: Any) -> str | None:
    """Of two skeletons, the first option by which they would give other logits."""
    ours, theirs = _options(model.config), _options(reloaded.config)
    for name in sorted(ours.keys() & theirs.keys()):
        if not _same(ours[name], theirs[name]):
            return f"its {name} is {ours[name]!r:.80}, and would be read as {theirs[name]!r:.80}"
    if ours.get("norm_topk_prob") is False and "norm_topk_prob" not in theirs:
        return "its norm_topk_prob is False, and would be read as True"
    pairs = zip(_angles(model), _angles(reloaded), strict=True)
    if not all(a.shape == b.shape and torch.allclose(a, b, 1e-5, 0) for a, b in pairs):
        return (
            f"its rope_parameters, {model.config.rope_parameters!r:.200}, would be read as others"
        )
    return None
