"""A float model whose layers stay on the meta device until `layer_by_layer` asks for each."""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
)
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from torchqkern._recipes.layers import READ_WEIGHTS, stack_of
from torchqkern._weights.tensor import check_dtype


def compute_buffers(model: PreTrainedModel, device: torch.device) -> None:
    """Such as RoPE's frequencies. The parameters must still be on the meta device."""
    for module in model.modules():
        buffers = dict(module.named_buffers(recurse=False))
        for name, buffer in buffers.items():
            setattr(module, name, torch.empty_like(buffer, device="cpu"))
        if buffers:
            model._init_weights(module)
        for name in buffers:
            setattr(module, name, getattr(module, name).to(device))


def _optional(location: str, name: str) -> str | None:
    return cached_file(location, name, _raise_exceptions_for_missing_entries=False)


def safetensors_of(location: str) -> list[str]:
    """The files of a folder's or a hub model's weights, if they are of that kind."""
    if single := _optional(location, SAFE_WEIGHTS_NAME):
        return [single]
    if (index := _optional(location, SAFE_WEIGHTS_INDEX_NAME)) is None:
        return []
    names = set(json.loads(Path(index).read_bytes())["weight_map"].values())
    return [str(cached_file(location, name)) for name in sorted(names)]


class _Checkpoint:
    """Loads some of the weights at a time, with transformers' own renamings and conversions."""

    def __init__(self, model: Any, location: str, slices: dict[str, Any]) -> None:
        self.model, self.location = model, location
        self.conversions: list[Any] = get_model_conversion_mapping(model)
        names = {module: name for name, module in model.named_modules()}
        self.layers = [f"{names[layer]}." for layer in stack_of(model)]
        kinds = WeightRenaming, WeightConverter
        rules: Any = [[x for x in self.conversions if isinstance(x, kind)] for kind in kinds]
        prefix = model.base_model_prefix
        expected = model.state_dict()
        self.wanted: dict[str, set[str]] = defaultdict(set)  # both by a layer's path, or by ""
        self.slices: dict[str, dict[str, Any]] = defaultdict(dict)
        self.unused: list[str] = []
        for key in expected:
            self.wanted[self._layer_of(key)].add(key)
        for key, values in slices.items():
            target, _ = rename_source_key(key, rules[0], rules[1], prefix, expected)
            if target in expected or key in expected:
                self.slices[self._layer_of(target if target in expected else key)][key] = values
            else:
                self.unused.append(key)

    def _layer_of(self, key: str) -> str:
        return next((path for path in self.layers if key.startswith(path)), "")

    def read(self, path: str) -> None:
        model, dtype = self.model, self.model.config.dtype
        options = LoadStateDictConfig(
            dtype=dtype, dtype_plan=model._get_dtype_plan(dtype), weight_mapping=self.conversions
        )
        found, _ = convert_and_load_state_dict_in_model(model, self.slices[path], options)
        if not path:
            model.tie_weights(missing_keys=found.missing_keys, recompute_mapping=False)
        model._adjust_missing_and_unexpected_keys(found)
        for name, shape, expected in found.mismatched_keys:
            raise ValueError(
                f"{self.location} has {name} as {tuple(shape)}, and its config says "
                f"{tuple(expected)}"
            )
        if missing := sorted(found.missing_keys & self.wanted[path]):
            raise ValueError(f"{self.location} lacks some of the model's weights, as {missing[0]}")


def open_pretrained(
    location: str, config: Any, files: list[str], dtype: torch.dtype | None
) -> tuple[PreTrainedModel, list[str]]:
    """The model, and the checkpoint's keys that it does not use. A dtype of None is its own."""
    slices: dict[str, Any] = {}
    for path in files:  # the pages of a mapped file would stay in the process
        file = safe_open(path, "pt", backend="pread")
        slices |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
    if (dtype := dtype or config.dtype) is None:
        stored = {"BF16": torch.bfloat16, "F16": torch.float16}
        dtype = next((stored[k] for x in slices.values() if (k := x.get_dtype()) in stored), None)
    check_dtype(dtype := dtype or torch.float32, "dtype")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    compute_buffers(model, torch.device("cpu"))
    checkpoint = _Checkpoint(model, location, slices)
    checkpoint.read("")
    for path in checkpoint.layers:
        vars(model.get_submodule(path[:-1]))[READ_WEIGHTS] = partial(checkpoint.read, path)
    if _optional(location, "generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(location)
    return model.eval(), checkpoint.unused
