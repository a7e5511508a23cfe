"""Finds where each parameter of a transformers model lies in a GGUF file, reading no weights."""

from dataclasses import dataclass, replace

from gguf import GGMLQuantizationType
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from torchqkern._architectures import READERS
from torchqkern._architectures.names import Name, Names
from torchqkern._architectures.transforms import Transform
from torchqkern._formats import lookup
from torchqkern._gguf.file import can_decode, has_kernel
from torchqkern._gguf.settings import Settings
from torchqkern.nn import _hf_experts

_QKV = ("attn_q", "attn_k", "attn_v")


@dataclass(frozen=True)
class Source:
    """One tensor of the file, or some of its rows."""

    name: str
    type: GGMLQuantizationType
    rows: slice | list[int]
    transform: Transform
    scale: str | None = None  # the tensor with a factor for each of its matrices

    def arranged(self, stored: Tensor) -> Tensor:
        """As the model has it, given the whole tensor's values or its quantized rows."""
        part = stored[self.rows]
        return self.transform.from_gguf(part if len(part) == len(stored) else part.clone())


class _Finder:
    def __init__(self, s: Settings, config: PreTrainedConfig) -> None:
        self.settings, self.file, self.config = s, s.file, config
        readers = {(reader.gguf_name, reader.model_type): reader for reader in READERS}
        self.architecture = readers[s.architecture, config.model_type]
        self.names = Names(self.architecture)

    def has(self, name: Name) -> bool:
        return str(name) in self.file.tensors

    def qkv_rows(self) -> list[int]:
        heads, kv_heads = self.config.num_attention_heads, self.config.num_key_value_heads
        return [count * self.config.head_dim for count in (heads, kv_heads, kv_heads)]

    def source(
        self,
        name: Name,
        shape: tuple[int, ...],
        rows: slice | list[int] = slice(None),
        part: str | None = None,
    ) -> Source:
        """`part` is the tensor that `rows` would be, if it were stored alone."""
        stored = self.settings.shape(str(name))
        # A matrix of one row may lose that axis, and a depthwise convolution loses its middle one.
        if shape not in (stored, (1, *stored), (*stored[:1], 1, *stored[1:])):
            raise self.file.inconsistent(
                f"{name} has shape {stored}, and its metadata calls for {shape}"
            )
        transform = self.architecture.transform(part or name.tensor, self.config)
        kind = self.file.tensors[str(name)].type
        return Source(str(name), kind, rows, transform, self.scale_of(name, kind, stored))

    def scale_of(
        self, name: Name, kind: GGMLQuantizationType, shape: tuple[int, ...]
    ) -> str | None:
        if not (has_kernel(kind) and lookup(kind.name).has_row_scales):
            return None
        # How finely to round activations to 4 bits, which neither llama.cpp nor these kernels do.
        self.settings.used_tensors.add(str(replace(name, suffix="input_scale")))
        if not self.has(scale := replace(name, suffix="scale")):
            return None
        if (found := self.settings.shape(str(scale))) != (wanted := shape[:-2] or (1,)):
            raise self.file.inconsistent(
                f"{scale} has shape {found}, and {name} calls for {wanted}"
            )
        self.settings.used_tensors.add(str(scale))
        return str(scale)

    def find(self, parameter: str, shape: tuple[int, ...]) -> list[Source]:
        """The parts that make the parameter, joined along its rows; none for an absent bias.

        A file may fuse projections that the model keeps apart, and the other way round.
        """
        name, *others = names = self.names.of(parameter)
        if others:
            if self.has(fused := name.beside("ffn_gate_up_exps")):
                return [self.source(fused, shape)]
            return [self.source(half, (shape[0], shape[1] // 2, *shape[2:])) for half in names]
        if not self.has(name):
            if stacks := self.architecture.pieces(name.tensor, self.config):
                return [self.source(name.beside(part), size) for part, size in stacks.items()]
            for tensor, total, held in self.architecture.shares(name.tensor, self.config):
                if self.has(joined := name.beside(tensor)):
                    return [self.source(joined, (total, *shape[1:]), held, name.tensor)]
            if name.tensor in _QKV and self.has(fused := name.beside("attn_qkv")):
                first = sum(self.qkv_rows()[: _QKV.index(name.tensor)])
                whole, rows = (sum(self.qkv_rows()), *shape[1:]), slice(first, first + shape[0])
                return [self.source(fused, whole, rows, name.tensor)]
            if name.tensor == "attn_qkv" and self.has(name.beside("attn_q")):
                pieces = zip(_QKV, self.qkv_rows(), strict=True)
                return [self.source(name.beside(part), (n, *shape[1:])) for part, n in pieces]
            if parameter.endswith((".bias", "correction_bias")):
                return []
        return [self.source(name, shape)]


def shapes_of(model: PreTrainedModel) -> dict[str, tuple[int, ...]]:
    """Of each parameter and saved buffer. Experts have QuantExperts' layout, as in the file."""
    saved = model.state_dict().keys()
    tensors = [*model.named_parameters(), *(x for x in model.named_buffers() if x[0] in saved)]
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors}
    for prefix, module in model.named_modules():
        if _hf_experts.is_experts(module):
            shapes |= {f"{prefix}.{key}_proj": x for key, x in _hf_experts.shapes(module).items()}
    return shapes


def find_sources(s: Settings, model: PreTrainedModel) -> dict[str, list[Source]]:
    """For each parameter of a model on the meta device. Raises unless file and model agree."""
    file, finder = s.file, _Finder(s, model.config)
    sources = {name: finder.find(name, shape) for name, shape in shapes_of(model).items()}
    used = {source.name: source.type for parts in sources.values() for source in parts}
    known, unused = used.keys() | s.used_tensors, finder.architecture.unused_tensors
    if extra := [
        name for name in file.tensors if name not in known and not name.startswith(unused)
    ]:
        raise file.unsupported(
            f"a {model.config.model_type} model has no place for its tensor {extra[0]!r}"
            + (f" and {len(extra) - 1} more" if len(extra) > 1 else "")
        )
    for kind, name in {kind: name for name, kind in used.items()}.items():
        if not can_decode(kind):
            raise ValueError(f"{file.path} has {name} in {kind.name}, which cannot be decoded")
    return sources
