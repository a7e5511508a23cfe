"""The names of a model's parameters in a GGUF file."""

import re
from dataclasses import dataclass
from typing import Any

from torchqkern._architectures.base import Architecture

_PARAMETER = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*?)(?:\.(weight|bias))?")
# By how a parameter's path ends: the stacks that make it, and their suffix.
_EXPERTS = {
    "experts.gate_up_proj": (("ffn_gate_exps", "ffn_up_exps"), "weight"),
    "experts.gate_up_proj_bias": (("ffn_gate_exps", "ffn_up_exps"), "bias"),
    "experts.down_proj_bias": (("ffn_down_exps",), "bias"),
}


@dataclass(frozen=True)
class Name:
    """A tensor's, in a GGUF file: `blk.3.attn_q.weight`."""

    layer: str | None
    tensor: str
    suffix: str

    def __str__(self) -> str:
        return ".".join(
            filter(None, (self.layer and f"blk.{self.layer}", self.tensor, self.suffix))
        )

    def beside(self, tensor: str) -> "Name":
        return Name(self.layer, tensor, self.suffix)


class Names:
    """What llama.cpp's converter calls the parameters of one kind of model."""

    def __init__(self, architecture: Architecture) -> None:
        import gguf

        self._architecture = architecture
        own = next(x for x in type(architecture).__mro__ if "model_type" in vars(x))
        numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        self._map = gguf.get_tensor_name_map(numbers[own.gguf_name], 1)  # type: ignore[attr-defined]

    def of(self, parameter: str) -> list[Name]:
        """The tensors that make it, in equal shares of its rows."""
        layer, path, suffix = _PARAMETER.fullmatch(parameter).groups()  # type: ignore[union-attr]
        own = self._architecture.tensor_names.get(f"{path}.{suffix}" if suffix else path)
        if own is not None:
            return [Name(layer, *own.partition(".")[::2])]
        for end, (stacks, kind) in _EXPERTS.items():
            if path.endswith(end):
                return [Name(layer, stack, kind) for stack in stacks]
        path = ".".join(self._architecture.renamed.get(part, part) for part in path.split("."))
        path = f"model.layers.0.{path}" if layer else path
        return [Name(layer, self._map[path].removeprefix("blk.0."), suffix or "weight")]


def stays_fp32(name: str) -> bool:
    """Whether llama.cpp wants this tensor in FP32: all but weights, and norms, routers and
    convolutions among those.
    """
    parts = ("_norm.", "ffn_gate_inp", "ssm_conv1d", "shortconv.conv.")
    return not name.endswith(".weight") or any(part in name for part in parts)


def decoder_of(model: Any) -> Any:
    """The module whose parameters are those named `model.*` here. Llama 4's is one further in."""
    decoder = model.get_decoder()
    return decoder if hasattr(decoder, "layers") else getattr(decoder, "model", decoder)
