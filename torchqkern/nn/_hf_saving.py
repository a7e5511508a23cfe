"""save_pretrained for a transformers model that holds QuantTensors.

transformers' own writes config.json over the folder's, and only then fails on the weights. Its
hooks for quantizers run neither after saving nor when saving fails. So such a model gets a
method of its own.
"""

import inspect
import json
import sys
from collections import Counter
from itertools import islice
from pathlib import Path
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn

from torchqkern._stored import VERSION, to_plain
from torchqkern._weights.tensor import QuantTensor
from torchqkern.nn._dequantize import METHOD, Dequantize, MemoryFootprint
from torchqkern.nn._hf_models import base_class, is_transformers, models_around, parts_of, remember
from torchqkern.nn._module import QuantModule
from torchqkern.nn._override import Outliving
from torchqkern.nn._staging import staged

# transformers skips a quantization method that it does not know, and gives the layers random
# weights. It does stop at a `transformers_weights` that names no safetensors file, and quotes it.
# The quantizer takes this entry out of the config before transformers looks.
GUARD_KEY, GUARD = "transformers_weights", "import torchqkern.hf before loading this model"


def _without_ties(model: Any, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Leaves out the quantized weights that loading ties to another, settings and all."""
    kept = dict(state_dict)
    for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        one, other = kept.get(target), kept.get(source)
        if not isinstance(one, QuantTensor) or not isinstance(other, QuantTensor):
            continue
        if one._packed is not other._packed:
            continue
        holder = model.get_submodule(source.rpartition(".")[0])
        if isinstance(holder, nn.Embedding) and not other._settings:  # it has none of its own
            kept[source] = other = one
        if one._settings == other._settings:
            del kept[target]
    return kept


def _with_float_embeddings(model: Any, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """peft saves the head and the embedding with an adapter on either, or if they were resized."""
    ends = {model.get_input_embeddings(), model.get_output_embeddings()}
    prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in ends)
    saved = model.get_adapter_state_dict(state_dict=state_dict)
    return state_dict | {
        key: weight.dequantize()
        for key, weight in state_dict.items()
        if key.startswith(prefixes) and key in saved and isinstance(weight, QuantTensor)
    }


def _method_of(model: Any) -> str | None:
    config = getattr(model.config, "quantization_config", None)
    return dict(config or {}).get("quant_method")


def _finish_config(path: Path, state_dict: dict[str, Tensor]) -> None:
    weights: Counter[str] = Counter()
    for weight in state_dict.values():
        if isinstance(weight, QuantTensor):
            weights[weight.format] += weight.numel()
    config = json.loads(path.read_bytes())
    format = max(weights, key=weights.__getitem__, default="q8_0")
    ours: dict[str, Any] = {"format": format, "head": None, "modules_to_not_convert": []}
    ours |= (config.get("quantization_config") or {}) | {"quant_method": METHOD, "version": VERSION}
    config |= {"quantization_config": ours, GUARD_KEY: GUARD}
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _by_name(save: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments under the names that the model's class gives them, or else transformers."""
    signature = inspect.signature(save)
    takes_any = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
    if takes_any or list(signature.parameters)[:1] != ["save_directory"]:
        signature = inspect.signature(base_class().save_pretrained.__get__(save.__self__))
    signature.bind(*args, **kwargs)  # raises as the call would
    return dict(zip(signature.parameters, args, strict=False)) | kwargs


def _check(model: Any, options: dict[str, Any]) -> None:
    if options.get("push_to_hub"):
        raise ValueError("push_to_hub must be False for a quantized model; call its push_to_hub()")
    if options.get("save_original_format"):
        raise ValueError(
            "save_original_format must be False for a quantized model: its weights cannot be split "
            "and renamed as those of the original checkpoint were"
        )
    if model._hf_peft_config_loaded:
        return
    if _method_of(model) not in (None, METHOD):
        raise ValueError(
            f"this model is also quantized with {_method_of(model)}, and from_pretrained takes one "
            "method: save its state_dict()"
        )
    if any("@" in key for key in model.state_dict()):  # as in `weight@0:256/512`
        raise ValueError(
            "a sharded model holds one rank's part of its weights, which from_pretrained could "
            "not load: call save_pretrained before sharding, or save each rank's state_dict()"
        )


def _save(model: Any, save: Any, options: dict[str, Any]) -> None:
    _check(model, options)
    given = options.get("state_dict")
    state_dict = model.state_dict() if given is None else given
    if model._hf_peft_config_loaded:  # with adapters, transformers saves those alone
        options["state_dict"] = _with_float_embeddings(model, state_dict)
    else:
        options["state_dict"] = to_plain(_without_ties(model, state_dict))
    # With a quantizer, transformers discards the `state_dict` argument. With conversions, it
    # splits and renames the weights as they were in the original checkpoint.
    hidden: dict[str, Any] = {"hf_quantizer": None, "_weight_conversions": []}
    own = {name: value for name, value in vars(model).items() if name in hidden}
    try:
        vars(model).update(hidden)
        with staged(options.pop("save_directory")) as folder:
            save(folder, **options)
            if (folder / "config.json").exists():
                _finish_config(folder / "config.json", state_dict)
    finally:
        for name in hidden.keys() - own.keys():
            vars(model).pop(name, None)
        vars(model).update(own)


class SavePretrained(Outliving):
    """transformers' save_pretrained, with the weights as `torchqkern.to_plain` stores them.

    The files replace those in the folder only once all of them are written.
    """

    name = "save_pretrained"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model = self.model()
        save, weights = type(model).save_pretrained.__get__(model), model.parameters()
        if _method_of(model) == METHOD or any(isinstance(p, QuantTensor) for p in weights):
            return _save(model, save, _by_name(save, args, kwargs))
        return save(*args, **kwargs)


def make_saveable(*modules: nn.Module) -> None:
    """Gives those that are transformers models the methods that know of quantized weights."""
    for model in filter(is_transformers, modules):
        for override in (SavePretrained, Dequantize, MemoryFootprint):
            override.install(model)


def _is_new_list(holder: nn.Module) -> bool:
    """Whether its constructor is filling it, so that no model holds it yet.

    transformers slices the list of layers in every forward, and each slice is such a list.
    """
    # Not from this frame: that would be a cycle, and keep every caller's variables alive.
    callers = (frame.f_code for frame, _ in islice(walk_stack(sys._getframe(1)), 7))
    return type(holder) is nn.ModuleList and nn.ModuleList.__init__.__code__ in callers


def _on_assignment(holder: nn.Module, name: str, value: nn.Module | Tensor | None) -> None:
    """Notices a quantized weight or layer that is put into a model by hand."""
    if base_class() is None or torch.compiler.is_compiling() or _is_new_list(holder):
        return
    if is_transformers(holder):
        remember(holder)
    weights = [value]
    if isinstance(value, nn.Module):
        weights = [
            p for part in parts_of(value) for p in vars(part).get("_parameters", {}).values()
        ]
    elif isinstance(holder, QuantModule):  # it is being built, or has been noticed
        return
    if any(isinstance(weight, QuantTensor) for weight in weights):
        make_saveable(holder, *models_around(holder))


nn.modules.module.register_module_module_registration_hook(_on_assignment)
nn.modules.module.register_module_parameter_registration_hook(_on_assignment)
