"""What peft needs of a quantized weight and has no hook to ask for.

peft treats the layers of a quantizer that it does not know as float ones. Left to itself it would
freeze a layer that it is told to train, and skip the experts that an adapter targets. So
its purpose is read from the call stack.
"""

import sys
from collections.abc import Collection
from types import FrameType

from torch import nn

_TRAINING_A_COPY = ("ModulesToSaveWrapper", "LNTuningLayer")
# These tuners, and DoRA, compute with the weight of the layer that they wrap.
_READING_THE_WEIGHT = tuple(
    f"peft.tuners.{name}."
    for name in ("glora", "hira", "paca", "peanut", "shira", "supertuning", "trainable_tokens")
)


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def is_peft(frame: FrameType) -> bool:
    return _module_of(frame).startswith("peft.")


def _reads_the_weight(layer: nn.Module) -> bool:
    is_dora = any((vars(layer).get("use_dora") or {}).values())
    return is_dora or type(layer).__module__.startswith(_READING_THE_WEIGHT)


def peft_obstacles(model: nn.Module) -> dict[nn.Module, str]:
    """The modules that must stay in floating point for the model's adapters to work."""
    obstacles: dict[nn.Module, str] = {}
    for owner in model.modules():
        names = getattr(type(owner), "adapter_layer_names", ())
        for name, child in owner.named_children():
            if name in (*names, "prompt_encoder"):
                obstacles |= dict.fromkeys(child.modules(), "part of an adapter")
            elif name == "base_layer" and "parameter_name" in vars(owner):
                obstacles[child] = "an adapter is added to its weight"
            elif name == "base_layer" and names and _reads_the_weight(owner):
                obstacles |= dict.fromkeys(child.modules(), "its adapter computes with its weight")
    return obstacles


def copying_to_train() -> bool:
    """Whether the `__deepcopy__` that calls this makes a copy for one of peft's layers to train."""
    frame = sys._getframe(1)
    while frame.f_back and (_module_of(frame) == "copy" or frame.f_code.co_name == "__deepcopy__"):
        frame = frame.f_back
    return is_peft(frame) and type(frame.f_locals.get("self")).__name__ in _TRAINING_A_COPY


def refuse_if_targeted(experts: nn.Module, names: Collection[str], peft: FrameType) -> None:
    """Raises if `peft` is about to add an adapter that targets these parameters of `experts`."""
    model, config = peft.f_locals.get("model"), peft.f_locals.get("peft_config")
    targets = getattr(config, "target_parameters", None) or ()
    suspects = [target for target in targets if target.rpartition(".")[2] in names]
    if not suspects or model is None:
        return
    for path in (path for path, module in model.named_modules() if module is experts):
        for key in (f"{path}.{name}" for name in names):
            if any(f".{key}".endswith(f".{target}") for target in suspects):
                raise NotImplementedError(
                    f"the adapter targets {key}, and quantized experts take no adapter: leave the "
                    "experts in floating point, merge the adapter into the float model before "
                    "quantizing, or name target_modules outside the experts"
                )
