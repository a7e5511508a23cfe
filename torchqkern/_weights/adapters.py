"""What peft and others need of a quantized weight and have no hook to ask for.

peft treats the layers of a quantizer that it does not know as float ones. Left to itself it would
freeze a layer that it is told to train, and fail to save one. So its purpose is read from the call
stack.
"""

import sys
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any

from torch import nn
from torch.compiler import is_compiling

_TRAINING_A_COPY = ("ModulesToSaveWrapper", "LNTuningLayer")
_NO_OBSTACLES = (None, "gate_up_proj", "down_proj")  # of `target_parameters`
# These tuners, and DoRA, compute with the weight of the layer that they wrap.
_READING_THE_WEIGHT = tuple(
    f"peft.tuners.{name}."
    for name in ("glora", "hira", "paca", "peanut", "shira", "supertuning", "trainable_tokens")
)


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def is_peft(frame: FrameType) -> bool:
    return _module_of(frame).startswith("peft.")


def _callers() -> Iterator[FrameType]:
    """The frames outside this package, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not _module_of(frame).startswith("torchqkern."):
            yield frame
        frame = frame.f_back


def called_from(*packages: str, directly: bool = False) -> bool:
    frames = [next(_callers())] if directly else _callers()
    return any(_module_of(frame).startswith(packages) for frame in frames)


def peft_frames() -> list[FrameType]:
    return list(filter(is_peft, _callers())) if "peft" in sys.modules else []


def merging_layer(*methods: str) -> Any:
    """peft's layer whose `merge` or `unmerge` is running, if the innermost is among `methods`."""
    both = "merge", "unmerge"
    for frame in peft_frames():
        if frame.f_code.co_name in both and "self" in frame.f_locals:  # a variant's are static
            return frame.f_locals["self"] if frame.f_code.co_name in (methods or both) else None
    return None


def saving_an_adapter() -> bool:
    if is_compiling():
        return False
    return any(frame.f_code.co_name == "save_pretrained" for frame in peft_frames())


def _reads_the_weight(layer: nn.Module) -> bool:
    is_dora = any((vars(layer).get("use_dora") or {}).values())
    is_transposed = bool(vars(layer).get("fan_in_fan_out"))  # which a quantized weight never is
    return is_dora or is_transposed or type(layer).__module__.startswith(_READING_THE_WEIGHT)


def peft_obstacles(model: nn.Module) -> dict[nn.Module, str]:
    """The modules that must stay in floating point for the model's adapters to work."""
    obstacles: dict[nn.Module, str] = {}
    for owner in model.modules():
        names = getattr(type(owner), "adapter_layer_names", ())
        for name, child in owner.named_children():
            if name in (*names, "prompt_encoder"):
                obstacles |= dict.fromkeys(child.modules(), "part of an adapter")
            elif name == "base_layer" and vars(owner).get("parameter_name") not in _NO_OBSTACLES:
                obstacles[owner.get_base_layer()] = "an adapter is added to its weight"  # type: ignore[operator]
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
                    f"the adapter targets {key}, and quantized experts take no adapter on a bias, "
                    "nor once they are sharded: add it before quantizing or sharding them"
                )
