"""QuantExperts. Stored layers name this module."""

import sys
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchqkern._ops import host, moe
from torchqkern._weights.adapted import adapted_ffn
from torchqkern._weights.adapters import is_peft, refuse_if_targeted
from torchqkern._weights.moe import (
    GateUp,
    ffn_arguments,
    ffn_sizes,
    gate_options,
    split_gate_up,
    stack_shape,
)
from torchqkern._weights.rearranged import Arrangement, Rearranged
from torchqkern._weights.tensor import QuantTensor
from torchqkern.nn._module import QuantModule, bias_parameter, check_activations, frozen

GATING = ("activation", "alpha", "limit")
_FLOAT_WEIGHTS = ("gate_up_proj", "down_proj")
_FLOAT_BIASES = {"gate_up_proj_bias": "gate_up_bias", "down_proj_bias": "down_bias"}


class ExpertsModule(QuantModule):
    """A layer that may stand in for transformers' experts."""

    _adaptable: ClassVar[tuple[str, ...]] = ()  # their parameters that an adapter can target
    # Their class, children, the order of their parameters, and attributes that this layer has too.
    _float_form: tuple[type, dict[str, Any], tuple[str, ...], dict[str, Any]] | None = None

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """peft is shown the float names too, or it would drop their part of an adapter unseen."""
        parameters = super().named_parameters(*args, **kwargs)
        if not is_peft(caller := sys._getframe(1)):
            return parameters
        names = self._float_form[2] if self._float_form else (*_FLOAT_WEIGHTS, *_FLOAT_BIASES)
        refuse_if_targeted(self, set(names) - set(self._adaptable), caller)
        return chain(parameters, ((name, self.get_parameter("down")) for name in names))


def _float_weight(name: str) -> Any:
    def get(experts: "QuantExperts") -> Rearranged:
        if name not in experts._buffers:
            raise AttributeError(name)
        return Rearranged(experts._parts(name), experts._arrangement(name))

    return property(get)


class QuantExperts(ExpertsModule):
    """The experts of one MoE layer, without its router; `moe_ffn` describes the arguments.

    The weights are the parameters `gate_up` (or `gate` and `up`) and `down`. Once `keep_on_cpu` is
    set, `.to(device)` leaves them on the CPU, and each call brings its tokens there and back.
    On CUDA, unless a gradient is wanted, that is queued on the stream, and a graph can hold it.
    """

    keep_on_cpu = False
    _quantized = ("gate_up", "gate", "up", "down")
    _settings = ("activations", "keep_on_cpu")
    # peft puts an adapter on a stack as a parametrization, which torch allows on a buffer. So these
    # two are buffers that hold None, and read as the float parameters would.
    _adaptable = _FLOAT_WEIGHTS
    gate_up_proj, down_proj = map(_float_weight, _FLOAT_WEIGHTS)
    gate_up: Any
    gate: Any
    up: Any
    down: Any
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def __init__(
        self,
        gate_up: GateUp,
        down: QuantTensor,
        *,
        activation: str = "silu",
        activations: str | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        alpha: float | None = None,
        limit: float | None = None,
    ) -> None:
        super().__init__()
        check_activations(activations)
        gate_options(activation, alpha, limit)
        weights = split_gate_up(gate_up)
        self.num_experts, self.hidden_size, self.intermediate_size = ffn_sizes(weights, down)
        weights["down"] = down
        for name in self._quantized:
            self.register_parameter(name, frozen(weights[name]) if name in weights else None)
        for name, bias, width in [
            ("gate_up_bias", gate_up_bias, 2 * self.intermediate_size),
            ("down_bias", down_bias, self.hidden_size),
        ]:
            self.register_parameter(name, bias_parameter(bias, name, (self.num_experts, width)))
        self.activation, self.activations = activation, activations
        self.alpha, self.limit = alpha, limit
        self._buffers.update(dict.fromkeys(_FLOAT_WEIGHTS))

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_buffers"].update(dict.fromkeys(_FLOAT_WEIGHTS))  # earlier releases stored none
        super().__setstate__(state)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """A parametrization gives back what it has taken."""
        if name in _FLOAT_WEIGHTS and isinstance(tensor, Rearranged):
            self._buffers[name] = None
        else:
            super().register_buffer(name, tensor, persistent)

    def _arrangement(self, name: str) -> Arrangement:
        """By the flags that transformers' experts have left here."""
        is_interleaved = name.startswith("gate_up") and not getattr(self, "is_concatenated", True)
        return Arrangement(getattr(self, "is_transposed", False), is_interleaved)

    def _parts(self, name: str) -> tuple[Any, ...]:
        keys = ("down",) if name == "down_proj" else ("gate_up", "gate", "up")
        return tuple(part for key in keys if (part := self._parameters[key]) is not None)

    def _has_float_form(self) -> bool:
        return self._float_form is not None

    def _become_float(self, floats: Callable[[Any], nn.Parameter]) -> None:
        """Experts that were kept on the CPU stay there, and must now be moved with the rest."""
        assert self._float_form is not None
        cls, children, names, attributes = self._float_form
        held, parameters = self._parameters, {}
        for name in names:
            order = self._arrangement(name)
            if name in _FLOAT_BIASES:
                bias: Any = held[_FLOAT_BIASES[name]]
                values = order._replace(transposed=False).to_float(bias.detach()[..., None])[..., 0]
            else:
                parts = [floats(part).detach() for part in self._parts(name)]
                values = order.to_float(torch.cat(parts, dim=1) if parts[1:] else parts[0])
            parameters[name] = nn.Parameter(values)
        for name in (*self._settings, *GATING, "_float_form"):
            vars(self).pop(name, None)
        vars(self).update(attributes, _parameters=parameters, _modules=dict(children), _buffers={})
        self.__class__ = cls

    def _check_weight(self, weight: QuantTensor, name: str) -> None:
        stack_shape(weight, name)

    def _saved_settings(self) -> dict[str, Any]:
        """With the gating, for from_pretrained, which builds the module."""
        return super()._saved_settings() | {name: getattr(self, name) for name in GATING}

    def _load_from_state_dict(self, *args: Any) -> None:
        if self.keep_on_cpu:
            host.wait()
        super()._load_from_state_dict(*args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        def all_but_moving(tensor: Tensor) -> Tensor:
            trial = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            return fn(tensor) if trial.is_cpu else tensor.to("cpu", trial.dtype)

        return super()._apply(all_but_moving if self.keep_on_cpu else fn, recurse)

    def forward(self, x: Tensor, expert_ids: Tensor, router_weights: Tensor) -> Tensor:
        """x: (tokens, hidden_size); expert_ids, router_weights: (tokens, top_k)."""
        if "parametrizations" in self._modules:
            return self._adapted(x, expert_ids, router_weights)
        fused = self.gate_up
        arguments = ffn_arguments(
            x,
            (self.gate, self.up) if fused is None else fused,
            self.down,
            expert_ids,
            router_weights,
            self.gate_up_bias,
            self.down_bias,
            gate_options(self.activation, self.alpha, self.limit),
            self.activations,
        )
        return (host.ffn if self.keep_on_cpu and not x.is_cpu else moe.ffn)(*arguments)

    def _adapted(self, x: Tensor, expert_ids: Tensor, router_weights: Tensor) -> Tensor:
        gate_up, down = self.gate_up_proj, self.down_proj
        if not isinstance(gate_up, Rearranged) or not isinstance(down, Rearranged):
            raise NotImplementedError(
                "a parametrization of quantized experts can only add to their weights, as LoRA "
                "does; call torchqkern.dequantize_ on them first"
            )
        gating = gate_options(self.activation, self.alpha, self.limit)
        rest = self.gate_up_bias, self.down_bias, gating, self.activations
        return adapted_ffn(x, gate_up, down, expert_ids, router_weights, *rest)

    def extra_repr(self) -> str:
        held = [(name, getattr(self, name)) for name in self._quantized]
        formats = ", ".join(f"{name}={w.format}" for name, w in held if w is not None)
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, {formats}, activation={self.activation}"
        )


class TransformersExperts(QuantExperts):
    """What `quantize_` makes of transformers' experts, whose id for "not here" is num_experts."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        expert_ids = top_k_index.masked_fill(top_k_index == self.num_experts, -1)
        return super().forward(hidden_states, expert_ids, top_k_weights)


class Llama4Experts(QuantExperts):
    """What `quantize_` makes of Llama 4's experts, each of which is given every token.

    A token that does not go to an expert comes as zeros, which give zeros, and so is skipped.
    """

    def _arrangement(self, name: str) -> Arrangement:
        return Arrangement(transposed=True)

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        """hidden_states: (experts * tokens, hidden_size)."""
        is_routed = hidden_states.ne(0).any(-1).view(self.num_experts, -1)
        experts = torch.arange(self.num_experts, device=is_routed.device)[:, None]
        ids = torch.where(is_routed, experts, -1).view(-1, 1)
        return super().forward(hidden_states, ids, hidden_states.new_ones(ids.shape))
