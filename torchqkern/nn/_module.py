"""What the modules with quantized weights share."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchqkern._weights.adapters import called_from
from torchqkern._weights.linear import not_quantized
from torchqkern._weights.tensor import QuantTensor, check_dtype
from torchqkern._weights.view import QuantView


def frozen(weight: QuantTensor) -> nn.Parameter:
    """`weight` as a parameter. One that already is a parameter stays shared."""
    if isinstance(weight, QuantView):
        return nn.Parameter(weight.gathered(), False)
    return weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, False)


def bias_parameter(bias: Tensor | None, name: str, shape: tuple[int, ...]) -> nn.Parameter | None:
    if bias is None:
        return None
    if not isinstance(bias, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor or None, got {type(bias).__name__}")
    if bias.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(bias.shape)}")
    return bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, bias.requires_grad)


def check_activations(activations: str | None) -> None:
    if activations not in (None, "int8", "float"):
        raise ValueError(f"activations must be 'int8', 'float' or None, got {activations!r}")


def become(module: nn.Module, stand_in: nn.Module) -> None:
    """Turns the module into its stand-in, keeping its hooks and every reference to it."""
    common = vars(nn.Module())
    module.__class__ = type(stand_in)
    module._parameters, module._modules = stand_in._parameters, stand_in._modules
    module._buffers = module._buffers | stand_in._buffers
    vars(module).update({key: value for key, value in vars(stand_in).items() if key not in common})


@contextmanager
def all_or_nothing(modules: Iterable[nn.Module]) -> Iterator[None]:
    """If the block raises, the modules get back their classes, attributes and parameters."""
    saved = [(m, type(m), dict(vars(m)), dict(m._parameters)) for m in modules]
    try:
        yield
    except (Exception, KeyboardInterrupt, SystemExit):
        for module, cls, attributes, parameters in saved:
            module.__class__ = cls
            vars(module).update(attributes)
            for name in vars(module).keys() - attributes.keys():
                del vars(module)[name]
            module._parameters.clear()
            module._parameters.update(parameters)
        raise


class QuantModule(nn.Module):
    _quantized: ClassVar[tuple[str, ...]]  # the parameters that are QuantTensors
    _settings: ClassVar[tuple[str, ...]] = ("activations",)  # attributes that are saved, once set
    _float_class: ClassVar[type[nn.Module]]

    def _check_weight(self, weight: QuantTensor, name: str) -> None:
        """Raises if the module could not run with this weight."""
        if not isinstance(weight, QuantTensor):
            raise not_quantized(weight, f"the {name} of a {type(self).__name__}")
        if weight.dim() != 2:
            raise ValueError(f"{name} must be one matrix, got shape {tuple(weight.shape)}")

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name in self._quantized and param is not None:
            if type(param) is nn.Parameter and called_from("transformers.integrations.peft"):
                # load_adapter assigns the float head that peft saves with an adapter on it.
                param = self.get_parameter(name).copy_(param.detach())  # type: ignore[assignment]
            self._check_weight(param, name)  # type: ignore[arg-type]
            param = frozen(param) if isinstance(param, QuantView) else param
        super().register_parameter(name, param)

    def _saved_settings(self) -> dict[str, Any]:
        return {name: value for name in self._settings if (value := getattr(self, name))}

    def _take_settings(self, settings: Mapping[str, Any]) -> None:
        """Those that this module has been given itself stay as they are."""
        for name in self._settings:
            if name in settings and not getattr(self, name):
                setattr(self, name, settings[name])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The settings ride on the weights, so the keys stay those of the float layer."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if keep_vars else self._quantized:
            if isinstance(weight := destination.get(prefix + name), QuantTensor):
                weight._settings = self._saved_settings()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        for name in self._quantized:
            if isinstance(weight := state_dict.get(prefix + name), QuantTensor):
                self._take_settings(weight._settings)

    def _has_float_form(self) -> bool:
        return "_float_class" in vars(type(self))

    def _become_float(self, floats: Callable[[Any], nn.Parameter]) -> None:
        """Turns into the layer that it stands for. `floats` gives the values of a weight."""
        self._parameters["weight"] = floats(self._parameters["weight"])
        for name in self._settings:
            vars(self).pop(name, None)
        self.__class__ = self._float_class  # type: ignore[assignment]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy that is made to be trained has float weights, and is a float layer."""
        super().__setstate__(state)
        if type(self._parameters.get(self._quantized[-1])) is nn.Parameter:
            if not self._has_float_form():
                raise NotImplementedError(
                    f"modules_to_save cannot train a {type(self).__name__}: leave it out of "
                    "modules_to_save, or in floating point when quantizing"
                )
            self._become_float(lambda weight: weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """Converts the weights in place, and all of them before anything else changes.

        Module would use swap_tensors, which refuses a weight that torch.compile has seen.
        """
        weights: dict[str, Any] = {
            name: p for name, p in self._parameters.items() if isinstance(p, QuantTensor)
        }
        for weight in weights.values():  # a cast to float64 would dequantize it
            trial = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
            check_dtype(trial.dtype, "the dtype of a QuantTensor")
        converted: dict[str, Any] = {name: fn(weight) for name, weight in weights.items()}
        for name, new in converted.items():
            self._check_weight(new, name)
        with all_or_nothing([self]):
            self._parameters.update(dict.fromkeys(weights))
            super()._apply(fn, recurse)
            self._parameters.update(weights)
        for name, new in converted.items():
            if torch._has_compatible_shallow_copy_type(weights[name], new):
                weights[name].data = new
            else:  # to or from the meta device
                self._parameters[name] = nn.Parameter(new, False)
        return self
