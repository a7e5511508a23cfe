"""Builds a transformers model on the meta device, and fills it from a GGUF file."""

import math
import warnings
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from torchqkern._architectures.transforms import InFloats, TiledColumns, Transform
from torchqkern._formats import lookup
from torchqkern._gguf import GgufFile
from torchqkern._gguf.file import has_kernel, is_float
from torchqkern._gguf.header import TensorInfo
from torchqkern._gguf.settings import Settings
from torchqkern._recipes.layers import READ_WEIGHTS
from torchqkern._weights.tensor import QuantTensor
from torchqkern.distributed import shard_
from torchqkern.hf import _long_rope
from torchqkern.hf._on_demand import compute_buffers
from torchqkern.hf.gguf.config import make_config
from torchqkern.hf.gguf.progress import reading_bar
from torchqkern.hf.gguf.sampling import sampling_options
from torchqkern.hf.gguf.sources import Source, find_sources
from torchqkern.hf.quantizer.quantizer import mark_quantized_
from torchqkern.nn import _hf_experts
from torchqkern.nn._convert import formats_of, hold
from torchqkern.nn._module import become

ORIGIN = "_gguf_origin"  # a model's attribute: the path and version of its file, for save_gguf


def _suppressed_tokens(file: GgufFile, vocabulary: int) -> list[int] | None:
    """llama.cpp never samples these, and passes over an id that is no token's."""
    listed = file.get("tokenizer.ggml.suppress_tokens", list, [])
    return [token for token in listed if type(token) is int and 0 <= token < vocabulary] or None


def _stays_quantized(source: Source) -> bool:
    return has_kernel(source.type) and source.transform.moves_rows


class Placement(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    cpu_moe: bool  # whether quantized experts stay on the CPU


class _Loader:
    """Each tensor goes to its device as it is read, and is packed there."""

    def __init__(self, settings: Settings, model: PreTrainedModel, placement: Placement) -> None:
        self.file, (self.dtype, self.device, self.cpu_moe) = settings.file, placement
        self.sources = find_sources(settings, model)
        self.kept_in_fp32 = tuple(model._keep_in_fp32_modules_strict or ())
        self.expanded: dict[str, TensorInfo] = {}

    def quantized(self, sources: list[Source], device: torch.device) -> QuantTensor:
        parts = [source.arranged(self.file.read(source.name).rows) for source in sources]
        rows = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-2)
        rows = torch.atleast_2d(rows).to(device)
        scales = None
        if any(source.scale for source in sources):
            pairs = zip(sources, parts, strict=True)
            columns = [self.scale(source).expand(*part.shape[:-1], 1) for source, part in pairs]
            scales = torch.cat(columns, dim=-2).squeeze(-1)
        return QuantTensor.from_ggml(rows, sources[0].type.name, self.dtype, scales)

    def scale(self, source: Source) -> Tensor:
        """What its stored values are multiplied by, with an axis for their rows and columns."""
        if source.scale is None:
            return torch.ones(1, 1)
        matrices = self.file.tensors[source.name].shape[:-2]
        return self.file.read(source.scale).floats(torch.float32).view(*matrices, 1, 1)

    def floats(self, source: Source, dtype: torch.dtype) -> Tensor:
        if not (is_float(source.type) or isinstance(source.transform, InFloats)):
            self.expanded[source.name] = self.file.tensors[source.name]
        wide = dtype if source.transform.moves_rows and not source.scale else torch.float32
        values = self.file.read(source.name).floats(wide)
        if source.scale:
            values.mul_(self.scale(source))
        return source.arranged(values).to(dtype)

    def plain(self, name: str, shape: torch.Size) -> Tensor:
        dtype = torch.float32 if name.endswith(self.kept_in_fp32) else self.dtype
        parts = [self.floats(source, dtype) for source in self.sources[name]]
        if not parts:
            return torch.zeros(shape, dtype=self.dtype)
        return (parts[0] if len(parts) == 1 else torch.cat(parts, dim=-2)).view(shape)

    def load_float_stacks(self, prefix: str, module: nn.Module, keys: list[str]) -> None:
        """Experts' weights or biases, which a model may keep transposed or interleaved."""
        device = torch.device("cpu") if self.cpu_moe else self.device
        for key in keys:
            parts = [self.floats(source, self.dtype) for source in self.sources[f"{prefix}.{key}"]]
            stack = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
            setattr(
                module, key, nn.Parameter(_hf_experts.unarranged(module, key, stack).to(device))
            )

    def load_experts(self, prefix: str, module: nn.Module) -> None:
        """One kernel runs all their weights, so these stay quantized only if each of them can."""
        first, down = (self.sources[f"{prefix}.{key}_proj"] for key in ("gate_up", "down"))
        keys = list(module._parameters)
        if not all(map(_stays_quantized, first + down)):
            if self.cpu_moe:
                raise ValueError(
                    f"cpu_moe keeps quantized experts on the CPU, and {prefix} of {self.file.path} "
                    f"is in {', '.join(sorted({source.type.name for source in first + down}))}"
                )
            return self.load_float_stacks(prefix, module, keys)
        self.load_float_stacks(prefix, module, [key for key in keys if key.endswith("_bias")])
        device = torch.device("cpu") if self.cpu_moe else self.device
        weights = tuple(self.quantized([source], device) for source in first)
        gate_up = weights if len(weights) == 2 else weights[0]
        become(module, _hf_experts.quantized(module, gate_up, self.quantized(down, device)))
        if self.cpu_moe:
            module.keep_on_cpu = True  # type: ignore[assignment]

    def load_matrix(self, module: Any, sources: list[Source]) -> None:
        order, block = sources[0].transform, lookup(sources[0].type.name).block
        tiles = None
        if isinstance(order, TiledColumns) and not order.keeps(block, module.in_features):
            tiles, sources = order.tiles, [replace(part, transform=Transform()) for part in sources]
        hold(module, nn.Parameter(self.quantized(sources, self.device), False))
        if tiles is not None:
            module._order_columns(tiles)

    def load(self, prefix: str, module: nn.Module) -> None:
        if _hf_experts.is_experts(module):
            return self.load_experts(prefix, module)
        for key, empty in list(module.named_buffers(recurse=False)):
            if (name := f"{prefix}.{key}") in self.sources:
                setattr(module, key, self.plain(name, empty.shape).to(self.device))
        for key, empty in list(module.named_parameters(recurse=False)):
            name = f"{prefix}.{key}"
            if name not in self.sources:  # tied to an earlier one
                continue
            types = {source.type for source in self.sources[name]}
            is_matrix = isinstance(module, nn.Linear | nn.Embedding) and key == "weight"
            if is_matrix and len(types) == 1 and all(map(_stays_quantized, self.sources[name])):
                self.load_matrix(module, self.sources[name])
            else:
                setattr(module, key, nn.Parameter(self.plain(name, empty.shape).to(self.device)))

    def load_layer(self, prefix: str, layer: nn.Module) -> None:
        for name, module in list(layer.named_modules(prefix=prefix)):
            self.load(name, module)

    def warn_of_expansion(self) -> None:
        if tensors := self.expanded.values():
            counts = Counter(info.type.name for info in tensors)
            formats = ", ".join(f"{count} in {name}" for name, count in counts.items())
            stored = sum(info.nbytes for info in tensors)
            held = sum(math.prod(info.shape) for info in tensors) * self.dtype.itemsize
            warnings.warn(
                f"{self.file.path} has tensors that no kernel here takes ({formats}); they are "
                f"dequantized, and hold {held / 1e6:,.1f} MB in place of {stored / 1e6:,.1f} MB",
                stacklevel=4,
            )


def load_model(
    file: GgufFile,
    placement: Placement,
    attn_implementation: str,
    group: Any,
    on_demand: bool = False,
) -> PreTrainedModel:
    settings = Settings(file)
    config = make_config(settings)
    if unknown := settings.account():
        warnings.warn(unknown, stacklevel=3)
    config.name_or_path = str(file.path)
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                config, dtype=placement.dtype, attn_implementation=attn_implementation
            )
    except RuntimeError as error:  # sizes whose product overflows
        raise file.inconsistent(f"its sizes make no model: {error}".splitlines()[0]) from error
    if placement.cpu_moe and not any(map(_hf_experts.is_experts, model.modules())):
        warnings.warn(f"cpu_moe does nothing, since {file.path} has no experts", stacklevel=3)
    loader = _Loader(settings, model, placement)
    tensors = (source.name for parts in loader.sources.values() for source in parts)
    later: set[nn.Module] = set()
    for index, layer in enumerate(model.model.layers if on_demand else ()):
        vars(layer)[READ_WEIGHTS] = partial(loader.load_layer, f"model.layers.{index}", layer)
        later.update(layer.modules())
    with (
        reading_bar(file, () if on_demand else tensors),
        torch.device("cpu"),
        torch.inference_mode(False),
    ):
        compute_buffers(model, placement.device)
        layer_ending_at = {list(layer.modules())[-1]: layer for layer in model.model.layers}
        for name, module in list(model.named_modules()):
            if module not in later:
                loader.load(name, module)
            layer = layer_ending_at.get(module)
            if group is not None and layer is not None and formats_of(layer):
                shard_(layer, group)  # so that one layer at most is whole
    if config.tie_word_embeddings:
        head, weight = model.get_output_embeddings(), model.get_input_embeddings().weight
        if isinstance(weight, QuantTensor):
            hold(head, weight)
        else:
            head.weight = weight
    if formats_of(model):
        mark_quantized_(model)
    if group is not None:
        shard_(model, group)
    model.generation_config.suppress_tokens = _suppressed_tokens(file, config.vocab_size)
    for option, value in sampling_options(file).items():
        setattr(model.generation_config, option, value)
    _long_rope.follow(model)
    vars(model)[ORIGIN] = str(file.path.absolute()), file.version
    loader.warn_of_expansion()
    return model.eval()
