"""GGUF files of random weights in the shapes of real models, in llama.cpp's Q4_K_M mix."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

import torchqkern as tq

_BLOCK, _POOL_BLOCKS = 256, 1 << 14


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    hidden: int
    intermediate: int  # of one expert, if it has experts
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    is_tied: bool
    rope_base: float
    experts: int = 0
    keys: dict[str, int | float] = field(default_factory=dict)  # its other metadata

    def cache_bytes(self, tokens: int) -> int:
        """Of 16-bit keys and values. Every other layer of Gemma 2 holds only its window."""
        windowed = min(tokens, int(self.keys.get("attention.sliding_window", tokens)))
        return self.layers * (tokens + windowed) * self.kv_heads * self.head_dim * 2


_GEMMA2 = {"attention.sliding_window": 4096}
_GEMMA2_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
SHAPES = {
    "llama-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256, False, 5e5),
    "gemma2-9b": Shape(
        "gemma2", 42, 3584, 14336, 16, 8, 256, 256000, True, 1e4, keys=_GEMMA2 | _GEMMA2_CAPS
    ),
    "qwen3-30b-a3b-12-layers": Shape(
        "qwen3moe", 12, 2048, 768, 32, 4, 128, 151936, False, 1e6, 128, {"expert_used_count": 8}
    ),
    "qwen3-1.7b": Shape("qwen3", 28, 2048, 6144, 16, 8, 128, 151936, True, 1e6),
    "qwen3-0.6b": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True, 1e6),
}


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    type: Type
    deviation: float | None = None  # by default, one that keeps the size of its input

    def values(self, generator: np.random.Generator) -> np.ndarray:
        deviation = self.deviation or self.shape[-1] ** -0.5
        if len(self.shape) == 1:
            return np.ones(self.shape, np.float32)
        if self.type == Type.F32:
            return generator.standard_normal(self.shape, np.float32) * np.float32(deviation)
        picks = generator.integers(_POOL_BLOCKS, size=math.prod(self.shape) // _BLOCK)
        return _blocks(self.type, deviation)[picks].reshape(*self.shape[:-1], -1)


@cache
def _blocks(type: Type, deviation: float) -> np.ndarray:
    """Blocks of Gaussian weights. A tensor draws from them, far sooner than it is quantized."""
    weights = torch.randn(_POOL_BLOCKS, _BLOCK, generator=torch.Generator().manual_seed(0))
    return tq.quantize(weights * deviation, type.name.lower()).to_ggml().numpy()


def _finer_type(layer: int, layers: int) -> Type:
    """Of V and down: Q6_K in the first and last eighth of the layers, and each third between."""
    is_outer = not layers // 8 <= layer < 7 * layers // 8
    return Type.Q6_K if is_outer or (layer - layers // 8) % 3 == 2 else Type.Q4_K


def _layer(s: Shape, index: int) -> Iterator[_Tensor]:
    finer, queries, keys = _finer_type(index, s.layers), s.heads, s.kv_heads
    stack, suffix = ((s.experts,), "_exps") if s.experts else ((), "")
    norms = dict.fromkeys(["attn_norm", "ffn_norm"], s.hidden)
    if s.architecture == "gemma2":
        norms |= dict.fromkeys(["post_attention_norm", "post_ffw_norm"], s.hidden)
    if s.architecture.startswith("qwen3"):
        norms |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], s.head_dim)
    parts: dict[str, tuple[tuple[int, ...], Type]] = {
        **{name: ((size,), Type.F32) for name, size in norms.items()},
        "attn_q": ((queries * s.head_dim, s.hidden), Type.Q4_K),
        "attn_k": ((keys * s.head_dim, s.hidden), Type.Q4_K),
        "attn_v": ((keys * s.head_dim, s.hidden), finer),
        "attn_output": ((s.hidden, queries * s.head_dim), Type.Q4_K),
        f"ffn_gate{suffix}": ((*stack, s.intermediate, s.hidden), Type.Q4_K),
        f"ffn_up{suffix}": ((*stack, s.intermediate, s.hidden), Type.Q4_K),
        f"ffn_down{suffix}": ((*stack, s.hidden, s.intermediate), finer),
    }
    if s.experts:
        parts["ffn_gate_inp"] = ((s.experts, s.hidden), Type.F32)
    for name, (shape, type) in parts.items():
        yield _Tensor(f"blk.{index}.{name}.weight", shape, type)


def tensors(s: Shape) -> list[_Tensor]:
    table = s.vocabulary, s.hidden
    # A token must outweigh what the layers add to it, or a prompt's tokens share their experts.
    embedding = _Tensor("token_embd.weight", table, Type.Q4_K, 4.0)
    head = _Tensor("token_embd.weight" if s.is_tied else "output.weight", table, Type.Q6_K)
    ends = [embedding] * (not s.is_tied) + [
        _Tensor("output_norm.weight", table[1:], Type.F32),
        head,
    ]
    return ends + [tensor for index in range(s.layers) for tensor in _layer(s, index)]


def _metadata(s: Shape) -> dict[str, int | float]:
    routing = {"expert_count": s.experts, "expert_feed_forward_length": s.intermediate}
    return {
        "vocab_size": s.vocabulary,
        "block_count": s.layers,
        "context_length": 8192,
        "embedding_length": s.hidden,
        "feed_forward_length": s.intermediate,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head_dim,
        "attention.value_length": s.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": s.rope_base,
        **(routing if s.experts else {}),
        **s.keys,
    }


def write(s: Shape, path: Path) -> None:
    """One tensor at a time. The file has no vocabulary, and so no token that ends an answer."""
    writer, listed = gguf.GGUFWriter(path, s.architecture), tensors(s)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_tokenizer_model("no_vocab")
    for key, value in _metadata(s).items():
        add = writer.add_uint32 if isinstance(value, int) else writer.add_float32
        add(f"{s.architecture}.{key}", value)  # type: ignore[arg-type]
    for tensor in listed:
        nbytes = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, tensor.type))
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), nbytes, tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    generator = np.random.default_rng(0)
    for tensor in listed:
        writer.write_tensor_data(tensor.values(generator))
    writer.close()
