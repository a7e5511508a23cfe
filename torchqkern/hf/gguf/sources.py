"""Finds where each parameter of a transformers model lies in a GGUF file, reading no weights."""

import re
from dataclasses import dataclass

from gguf import GGMLQuantizationType
from transformers import PreTrainedModel

from torchqkern._gguf import GgufFile, Stored
from torchqkern._gguf.file import can_decode
from torchqkern.hf.gguf.rope import FACTOR_TENSORS

_OUTSIDE_LAYERS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm"}
_OUTSIDE_LAYERS["lm_head"] = "output"
_IN_LAYERS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
}
_IN_GEMMA_LAYERS = _IN_LAYERS | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_QKV = ("attn_q", "attn_k", "attn_v")
# llama.cpp rotates neighbouring rows of a head in these, and transformers its two halves.
_INTERLEAVED = ("llama", "granitemoe")


@dataclass(frozen=True)
class Source:
    """One tensor of the file, or some of its rows."""

    name: str
    type: GGMLQuantizationType
    rows: slice
    interleaved_heads: int = 0

    def read(self, file: GgufFile) -> Stored:
        rows = file.read(self.name).rows
        if self.name.endswith(".bias"):  # each value belongs to a row of the weight
            rows = rows.view(file.tensors[self.name].shape[0], -1)
        rows = rows[self.rows]
        if self.interleaved_heads:  # whole rows move, so nothing is quantized again
            rows = rows.unflatten(0, (self.interleaved_heads, -1, 2)).transpose(1, 2).flatten(0, 2)
        return Stored(self.type, rows)


class _Finder:
    def __init__(self, file: GgufFile, model: PreTrainedModel) -> None:
        self.file, config = file, model.config
        self.architecture = file.get("general.architecture", str)
        self.names = _IN_GEMMA_LAYERS if self.architecture.startswith("gemma") else _IN_LAYERS
        kv_heads = config.num_key_value_heads
        self.heads = dict(zip(_QKV, [config.num_attention_heads, kv_heads, kv_heads], strict=True))
        self.qkv_rows = [heads * config.head_dim for heads in self.heads.values()]

    def source(
        self, name: str, shape: tuple[int, ...], rows: slice = slice(None), heads: int = 0
    ) -> Source:
        info = self.file.tensors.get(name)
        if info is None:
            raise self.file.inconsistent(f"it lacks the tensor {name}")
        if shape not in (info.shape, (1, *info.shape)):  # a matrix of one row may lose that axis
            raise self.file.inconsistent(
                f"{name} has shape {info.shape}, and its metadata calls for {shape}"
            )
        return Source(name, info.type, rows, heads)

    def find(self, parameter: str, shape: tuple[int, ...]) -> list[Source]:
        """The parts that make the parameter, joined along its rows; none for an absent bias."""
        module = parameter.removesuffix(".weight").removesuffix(".bias")
        suffix = "bias" if parameter.endswith(".bias") else "weight"
        if module in _OUTSIDE_LAYERS:
            return [self.source(f"{_OUTSIDE_LAYERS[module]}.{suffix}", shape)]
        layer, module = module.removeprefix("model.layers.").split(".", 1)
        part = self.names[re.sub(r"^block_sparse_moe", "mlp", module)]
        name = f"blk.{layer}.{{}}.{suffix}".format
        interleaved = self.architecture in _INTERLEAVED and part in _QKV[:2]
        heads = self.heads[part] if interleaved else 0

        if name(part) not in self.file.tensors:
            if part in _QKV and name("attn_qkv") in self.file.tensors:
                first = sum(self.qkv_rows[: _QKV.index(part)])
                whole, rows = (sum(self.qkv_rows), *shape[1:]), slice(first, first + shape[0])
                return [self.source(name("attn_qkv"), whole, rows, heads)]
            if part == "attn_qkv" and name("attn_q") in self.file.tensors:
                pieces = zip(_QKV, self.qkv_rows, strict=True)
                return [self.source(name(piece), (rows, shape[1])) for piece, rows in pieces]
            if part == "ffn_gate_up_exps":
                half = (shape[0], shape[1] // 2, shape[2])
                return [self.source(name(f"ffn_{piece}_exps"), half) for piece in ("gate", "up")]
            if suffix == "bias":
                return []
        return [self.source(name(part), shape, heads=heads)]


def find_sources(file: GgufFile, model: PreTrainedModel) -> dict[str, list[Source]]:
    """For each parameter of a model on the meta device. Raises unless file and model agree."""
    finder = _Finder(file, model)
    sources = {name: finder.find(name, tuple(p.shape)) for name, p in model.named_parameters()}
    used = {source.name: source.type for parts in sources.values() for source in parts}
    if extra := [name for name in file.tensors if name not in used and name not in FACTOR_TENSORS]:
        raise file.inconsistent(
            f"a {finder.architecture} model has no place for its tensor {extra[0]!r:.80}"
            + (f" and {len(extra) - 1} more" if len(extra) > 1 else "")
        )
    for kind, name in {kind: name for name, kind in used.items()}.items():
        if not can_decode(kind):
            raise ValueError(f"{file.path} has {name} in {kind.name}, which cannot be decoded")
    return sources
