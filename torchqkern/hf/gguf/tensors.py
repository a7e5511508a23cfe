"""Makes a GGUF file's tensors of a model's parameters: the inverse of model.py."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor, nn

from torchqkern._architectures.base import Architecture, Shapes
from torchqkern._architectures.names import Names, stays_fp32
from torchqkern._architectures.transforms import TiledColumns, Transform
from torchqkern._formats import lookup
from torchqkern._gguf import GgufFile
from torchqkern._gguf.file import has_kernel
from torchqkern._gguf.writing import Planned, float_type
from torchqkern._weights.tensor import QuantTensor
from torchqkern.hf.gguf.sources import Source
from torchqkern.nn import QuantExperts, _hf_experts
from torchqkern.nn.linear import TiledLinear

Sources = dict[str, list[Source]]


@dataclass(frozen=True)
class Held:
    """A parameter as the model has it. Only experts' gate and up may be two `tensors`."""

    tensors: tuple[Tensor, ...]
    is_tiled: bool = False  # whether its columns are in the file's order already
    arrange: Callable[[Tensor], Tensor] = Tensor.detach  # floats, into QuantExperts' layout


def _of_experts(module: Any) -> dict[str, Held]:
    if not isinstance(module, QuantExperts):
        return {
            key: Held((tensor,), arrange=partial(_hf_experts.arranged, module, key))
            for key, tensor in module.named_parameters()
        }
    parts = {
        "gate_up_proj": (module.gate, module.up) if module.gate_up is None else (module.gate_up,),
        "down_proj": (module.down,),
        "gate_up_proj_bias": (module.gate_up_bias,),
        "down_proj_bias": (module.down_bias,),
    }
    return {key: Held(tensors) for key, tensors in parts.items() if tensors[0] is not None}  # type: ignore[arg-type]


def held_by(decoder: nn.Module, head: nn.Module) -> dict[str, Held]:
    """By the names of the float model's parameters and saved buffers."""
    held: dict[str, Held] = {}
    for prefix, module in [
        *decoder.named_modules(prefix="model"),
        *head.named_modules(prefix="lm_head"),
    ]:
        if isinstance(module, QuantExperts) or _hf_experts.is_experts(module):
            held |= {f"{prefix}.{key}": x for key, x in _of_experts(module).items()}
            continue
        for key, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and key not in module._non_persistent_buffers_set:
                is_tiled = key == "weight" and isinstance(module, TiledLinear)
                held[f"{prefix}.{key}"] = Held((tensor,), is_tiled)
    return held


def usual_layout(architecture: Architecture, config: Any, shapes: Shapes) -> tuple[Sources, Shapes]:
    """Where llama.cpp's converter would put parameters of these shapes, and its tensors' shapes."""
    names, sources = Names(architecture), {}
    stored: dict[str, tuple[int, ...]] = {}
    for parameter, shape in shapes.items():
        try:
            first, *others = names.of(parameter)
        except KeyError:
            raise ValueError(
                f"GGUF cannot hold this model: {architecture.gguf_name} has no {parameter}"
            ) from None
        if others:
            parts = dict.fromkeys([first, *others], (shape[0], shape[1] // 2, *shape[2:]))
        elif pieces := architecture.pieces(first.tensor, config):
            parts = {first.beside(tensor): size for tensor, size in pieces.items()}
        elif first.tensor.endswith(("conv", "conv1d")) and len(shape) == 3:
            parts = {first: (shape[0], shape[2])}
        else:
            parts = {first: shape[1:] if first.tensor == "ffn_gate_inp_shexp" else shape}
        sources[parameter] = [
            Source(str(name), Type.F32, slice(None), architecture.transform(name.tensor, config))
            for name in parts
        ]
        stored |= {str(name): size for name, size in parts.items()}
    return sources, stored


@dataclass(frozen=True)
class _Part:
    """What one parameter gives to one tensor of the file: the `index`th share of its rows."""

    parameter: str
    held: Held
    source: Source
    shapes: list[torch.Size]  # of all the parameter's shares, as the model has them
    index: int

    @property
    def tensor(self) -> Tensor:
        return self.held.tensors[self.index if len(self.held.tensors) > 1 else 0]

    @property
    def transform(self) -> Transform:
        return Transform() if self.held.is_tiled else self.source.transform

    @property
    def cuts_blocks(self) -> bool:
        order, tensor = self.transform, self.tensor
        if not (isinstance(order, TiledColumns) and isinstance(tensor, QuantTensor)):
            return False
        return not order.keeps(lookup(tensor.format).block, tensor.shape[-1])

    @property
    def format(self) -> str | None:
        """None if it goes into the file as floats."""
        if not isinstance(self.tensor, QuantTensor):
            return None
        if lookup(self.tensor.format).is_fpx:
            raise ValueError(
                f"{self.parameter} is {self.tensor.format}, and GGUF has no FPx format; quantize "
                "the float model to a GGML format or a mix, such as q6_k or q4_k_m"
            )
        moves = self.transform.moves_rows and not self.cuts_blocks
        return self.tensor.format if moves and not stays_fp32(self.source.name) else None

    def share(self) -> Tensor:
        """Blocks or floats, as the model has them."""
        tensor = self.tensor
        if isinstance(tensor, QuantTensor):
            value = (tensor.to_ggml() if self.format else tensor.dequantize()).cpu()
        else:
            value = self.held.arrange(tensor.detach()).cpu()
        return self._share_of(value)

    def factors(self) -> Tensor:
        """The row scales of its share: (matrices, rows)."""
        column = self.tensor.row_scales.cpu()[..., None]  # type: ignore[attr-defined]
        return torch.atleast_2d(self._share_of(column)[..., 0])

    def _share_of(self, value: Tensor) -> Tensor:
        shape = self.shapes[self.index]
        if len(self.shapes) == len(self.held.tensors):
            return value.reshape(*shape[:-1], -1)
        if self.source.name.endswith(".bias"):
            return value.split([each[-1] for each in self.shapes], -1)[self.index]
        rows = value.reshape(*shape[:-2], -1, value.shape[-1])
        return rows.split([each[-2] for each in self.shapes], -2)[self.index]

    def stored(self) -> Tensor:
        share = self.share()
        return self.transform.to_gguf(share if self.transform.moves_rows else share.float())

    def is_as_read(self, values: Tensor) -> bool:
        """Whether the model has what `load_gguf` would make of the file's FP32 values."""
        share = self.share()
        return torch.equal(self.source.arranged(values).to(share.dtype), share)


def _joined(parts: list[_Part], rows: int) -> Tensor:
    first = parts[0].stored()
    if len(parts) == 1:
        return first
    whole = first.new_empty(rows, *first.shape[1:])
    for part in parts:
        whole[part.source.rows] = part.stored().to(whole.dtype)
    return whole


def _stacked(halves: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([half.to_ggml().cpu() for half in halves], 1)  # type: ignore[attr-defined]


def _planned(name: str, shape: tuple[int, ...], parts: list[_Part]) -> Planned | None:
    """None if its parts have several formats."""
    first = parts[0]
    if len(first.held.tensors) > len(first.shapes):  # gate and up, for a file that joins them
        halves = [replace(first, index=index) for index in range(2)]
        if halves[0].format != halves[1].format:
            return None
        return Planned(
            Type[str(first.format).upper()], shape, partial(_stacked, first.held.tensors)
        )
    if len({part.format for part in parts}) > 1:
        return None
    if first.format is not None:
        kind = Type[first.format.upper()]
    else:
        kind = Type.F32 if len(shape) == 1 or stays_fp32(name) else float_type(first.tensor.dtype)
    return Planned(kind, shape, partial(_joined, parts, shape[0]))


def _scale(name: str, parts: list[_Part]) -> Tensor:
    """The `.scale` tensor that goes with nvfp4's blocks."""
    if len(parts[0].held.tensors) > len(parts[0].shapes):
        rows = [half.row_scales.cpu() for half in parts[0].held.tensors]  # type: ignore[attr-defined]
    else:
        rows = [part.factors() for part in parts]
    factors = torch.cat(rows, -1)
    if not (factors == factors[:, :1]).all():
        raise ValueError(
            f"the rows of {parts[0].parameter} have several scales, and GGUF keeps one for each "
            f"matrix of {name}; dequantize it first"
        )
    return factors[:, 0].clone(memory_format=torch.contiguous_format)


def scale_name(name: str, suffix: str = "scale") -> str:
    return f"{name.removesuffix('.weight')}.{suffix}"


def copied(file: GgufFile, name: str) -> Planned:
    info = file.tensors[name]
    return Planned(info.type, info.shape, lambda: file.read(name).rows)


def _is_unchanged(file: GgufFile, name: str, parts: list[_Part], is_float_model: bool) -> bool:
    """Of a tensor that the model holds as floats, which loading may have rounded or decoded."""
    if any(isinstance(part.tensor, QuantTensor) for part in parts):
        return False
    if is_float_model and has_kernel(file.tensors[name].type):  # it was dequantized on purpose
        return False
    values = file.read(name).floats(torch.float32)
    if scale := parts[0].source.scale:
        values *= file.read(scale).floats(torch.float32).view(*values.shape[:-2], 1, 1)
    return all(part.is_as_read(values) for part in parts)


def plan_tensors(
    held: Mapping[str, Held], sources: Sources, shapes: Shapes, origin: GgufFile | None = None
) -> dict[str, Planned] | None:
    """The tensors of `shapes` that have a source. None if the parameters do not fit that layout."""
    parts = defaultdict(list)
    for parameter, its in sources.items():
        if not its and held[parameter].tensors[0].any():  # a bias that the file lacks
            return None
        sizes = [x.arranged(torch.empty(shapes[x.name], device="meta")).shape for x in its]
        for index, source in enumerate(its):
            parts[source.name].append(_Part(parameter, held[parameter], source, sizes, index))
    is_float_model = not any(isinstance(x.tensors[0], QuantTensor) for x in held.values())
    tensors: dict[str, Planned] = {}
    for name, its_parts in parts.items():
        first = its_parts[0]
        if origin is not None and _is_unchanged(origin, name, its_parts, is_float_model):
            tensors |= {x: copied(origin, x) for x in (name, first.source.scale) if x}
            continue
        if (tensor := _planned(name, shapes[name], its_parts)) is None:
            return None
        tensors[name] = tensor
        if first.format is not None and lookup(first.format).has_row_scales:
            scale = _scale(name, its_parts)
            if first.source.scale or (scale != 1).any():
                tensors[scale_name(name)] = Planned.of(scale)
    if cut := [part.parameter for each in parts.values() for part in each if part.cuts_blocks]:
        warnings.warn(
            f"{len(cut)} weights, as {cut[0]}, are saved in floating point: GGUF has their columns "
            "in an order that cuts through their blocks. quantize_ with a mix avoids that",
            stacklevel=4,
        )
    return tensors
