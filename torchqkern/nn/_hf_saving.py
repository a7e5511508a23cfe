"""save_pretrained for a transformers model that holds QuantTensors.

transformers' own writes config.json over the folder's, and only then fails on the weights. Its
hooks for quantizers run neither after saving nor when saving fails. So such a model takes a
subclass of its class, with the same name and this method. A method kept in the model itself would
be a cycle, and `del model` would free nothing.
"""

import inspect
import json
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torchqkern._stored import VERSION, to_plain
from torchqkern._weights.tensor import QuantTensor
from torchqkern.nn._hf_models import base_class, is_transformers, models_around
from torchqkern.nn._staging import staged

METHOD = "torchqkern"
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
    if not model._hf_peft_config_loaded:  # with adapters, transformers saves those alone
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


class _Saveable:
    def save_pretrained(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """transformers' save_pretrained, with the weights as `torchqkern.to_plain` stores them.

        The files replace those in the folder only once all of them are written.
        """
        save = super().save_pretrained  # type: ignore[misc]
        if _method_of(self) == METHOD or any(isinstance(p, QuantTensor) for p in self.parameters()):
            return _save(self, save, _by_name(save, args, kwargs))
        return save(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle finds a class by its name, and this one's leads to the model's first class."""
        reduced = super().__reduce_ex__(max(protocol, 2))
        cls = type(self)
        return (_new, cls.__bases__[1:], *reduced[2:]) if _Saveable in cls.__bases__ else reduced  # type: ignore[return-value]


@cache
def _saveable(cls: type) -> type:
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(cls.__name__, (_Saveable, cls), names)


def _new(cls: type) -> Any:
    return object.__new__(_saveable(cls))


def make_saveable(*modules: nn.Module) -> None:
    """Gives those that are transformers models the save_pretrained of this file."""
    for model in filter(is_transformers, modules):
        if not isinstance(model, _Saveable):
            model.__class__ = _saveable(type(model))  # type: ignore[arg-type]


def _on_assignment(holder: nn.Module, name: str, value: nn.Module | Tensor | None) -> None:
    """Notices a quantized weight or layer that is put into a model by hand."""
    # transformers leaves this mark on the modules that it builds, which spares others the search.
    if "_is_hf_initialized" in vars(holder) or is_transformers(holder):
        weights = value.parameters() if isinstance(value, nn.Module) else [value]
        if any(isinstance(weight, QuantTensor) for weight in weights):
            make_saveable(holder, *models_around(holder))


nn.modules.module.register_module_module_registration_hook(_on_assignment)
nn.modules.module.register_module_parameter_registration_hook(_on_assignment)
