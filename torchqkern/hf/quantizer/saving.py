"""save_pretrained for a model that holds QuantTensors.

Pickled models name `save_pretrained`, so it can never move.
"""

import inspect
import json
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from torchqkern._stored import to_plain
from torchqkern._weights.tensor import QuantTensor
from torchqkern.distributed._module import ShardedModule
from torchqkern.hf.quantizer.staging import staged

# transformers skips a quantization method that it does not know, and gives the layers random
# weights. It does stop at a `transformers_weights` that names no safetensors file, and quotes it.
# The quantizer takes this entry out of the config before transformers looks.
GUARD_KEY, GUARD = "transformers_weights", "import torchqkern.hf before loading this model"


def _without_ties(model: PreTrainedModel, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Leaves out the quantized weights that loading ties to another."""
    kept = dict(state_dict)
    for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        one, other = kept.get(target), kept.get(source)
        quantized = isinstance(one, QuantTensor) and isinstance(other, QuantTensor)
        if quantized and one._packed is other._packed:  # type: ignore[union-attr]
            del kept[target]
    return kept


def _add_guard(path: Path) -> None:
    config = json.loads(path.read_bytes()) | {GUARD_KEY: GUARD}
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _by_name(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments under the names that the model's class gives them, or else transformers."""
    signature = inspect.signature(type(model).save_pretrained)
    takes_any = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
    if takes_any or list(signature.parameters)[1:2] != ["save_directory"]:
        signature = inspect.signature(PreTrainedModel.save_pretrained)
    signature.bind(model, *args, **kwargs)  # raises as the call would
    return dict(zip(list(signature.parameters)[1:], args, strict=False)) | kwargs


def _takes(model: Any, name: str) -> bool:
    parameters = inspect.signature(type(model).save_pretrained).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> None:
    """transformers' save_pretrained, with the weights as `to_plain` stores them.

    The files replace those in the folder only once all of them are written.
    """
    options = _by_name(model, args, kwargs)
    if options.get("push_to_hub"):
        raise ValueError("push_to_hub must be False for a quantized model; call its push_to_hub()")
    if options.get("save_original_format"):
        raise ValueError(
            "save_original_format must be False for a quantized model: its weights cannot be split "
            "and renamed as those of the original checkpoint were"
        )
    if _takes(model, "save_original_format"):
        options["save_original_format"] = False
    if not model._hf_peft_config_loaded:  # with adapters, transformers saves those alone
        if any(isinstance(module, ShardedModule) for module in model.modules()):
            raise ValueError(
                "a sharded model holds one rank's part of its weights, which from_pretrained could "
                "not load: call save_pretrained before sharding, or save each rank's state_dict()"
            )
        given = options.get("state_dict")
        state_dict = model.state_dict() if given is None else given
        options["state_dict"] = to_plain(_without_ties(model, state_dict))

    # While there is a quantizer, transformers discards the `state_dict` argument.
    quantizer, model.hf_quantizer = model.hf_quantizer, None
    try:
        with staged(options.pop("save_directory")) as folder:
            type(model).save_pretrained(model, folder, **options)
            if (folder / "config.json").exists():
                _add_guard(folder / "config.json")
    finally:
        model.hf_quantizer = quantizer
