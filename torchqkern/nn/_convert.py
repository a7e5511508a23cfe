"""Which weights of a model are quantized, and the steps that swap the results in."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from torchqkern._formats import Format, lookup
from torchqkern._weights.adapters import peft_obstacles
from torchqkern._weights.tensor import QuantTensor, quantize
from torchqkern.nn import QuantEmbedding, QuantExperts, QuantLinear, _hf_experts
from torchqkern.nn._hf_models import heads_of
from torchqkern.nn._module import become
from torchqkern.nn._report import LayerReport
from torchqkern.nn.linear import QuantConv1D, as_matrix, is_conv1d

Filter = Callable[[nn.Module, str], bool]
Outcome = tuple[str | None, str]  # a format, or None for floating point, and a note
Commit = Callable[[], None]
Slot = tuple[nn.Module, str]  # a module, and "weight", or its experts' "gate_up" or "down"
Encode = Callable[[str, Tensor, str], QuantTensor]  # given a slot's key, its weight and a format

MIX = "_quantized_as"  # a model's attribute: the name of the mix that it was given
_FILTERED, _ALREADY = "left out by the filter", "already quantized"
_QUANTIZED_CLASS: dict[type, type] = {nn.Linear: QuantLinear, nn.Embedding: QuantEmbedding}
# What models call the layers beside their `experts` that decide how much each expert counts.
_ROUTER_NAMES = {"gate", "router", "shared_expert_gate"}
_HEAD_FORMATS = ("q6_k", "q8_0")  # the first that fits, as in llama.cpp


def formats_of(model: nn.Module) -> Counter[str]:
    """How many weights each quantized format holds."""
    weights: Counter[str] = Counter()
    for parameter in model.parameters():
        if isinstance(parameter, QuantTensor):
            weights[parameter.format] += parameter.numel()
    return weights


def parameter_bytes(model: nn.Module) -> int:
    return sum(p.nbytes for p in model.parameters() if not nn.parameter.is_lazy(p))


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def check_encoders(format: str, head: str | None) -> None:
    for name in (format,) if head is None else (format, head):
        lookup(name).check_encoder()


def _fit(format: Format, in_features: int) -> Outcome:
    """The format to use in place of `format`, and a note on why."""
    if format.fits(in_features):
        return format.name, ""
    note = f"{format.name} needs in_features to be a multiple of {format.block}, got {in_features}"
    fits = format.fallback is not None and lookup(format.fallback).fits(in_features)
    return (format.fallback, note) if fits else (None, f"{note}; FPx formats fit")


@cache
def _error(format: str) -> float:
    """The format's relative error on normal weights."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(16, 4096, generator=generator, dtype=torch.float32, device="cpu")
    return float((quantize(weight, format).dequantize() - weight).norm() / weight.norm())


def _fit_head(body: Format, in_features: int) -> Outcome:
    """No later layer averages the head's errors away, so it never gets a coarse format."""
    format = next((name for name in _HEAD_FORMATS if lookup(name).fits(in_features)), None)
    if format is None:
        return None, f"the head takes {' or '.join(_HEAD_FORMATS)}, and neither fits; pass `head`"
    if _error(body.name) <= _error(format):
        return _fit(body, in_features)
    return format, "the head"


@contextmanager
def _naming(layer: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RuntimeError) as error:
        kind = next(k for k in (TypeError, ValueError, RuntimeError) if isinstance(error, k))
        raise kind(
            f"cannot quantize {layer or 'the model'}, so the model is unchanged: {error}"
        ) from error


def hold(module: nn.Module, weight: Tensor) -> None:
    """Gives a Linear or an Embedding a quantized parameter as its weight.

    This runs no hook: it is for the caller to `make_saveable` the model, once.
    """
    # A new class, not a new module, keeps its hooks and every reference to it.
    own = QuantConv1D if is_conv1d(module) else type(module)
    module.__class__ = _QUANTIZED_CLASS.get(own, own)
    module._parameters["weight"] = weight  # type: ignore[assignment]


class Conversion:
    """A plan for a model. `encode` makes each job's weights, and `commits` then swap them in.

    `owners` are the transformers models whose heads get the format `head`. `choices` are a mix's.
    """

    def __init__(
        self,
        model: nn.Module,
        format: str,
        filter: Filter | None,
        head: str | None,
        owners: list[nn.Module],
        choices: Mapping[Slot, Outcome] | None = None,
    ) -> None:
        self.choices = choices or {}
        self.format, self.head = lookup(format), None if head is None else lookup(head)
        self.heads = set().union(*map(heads_of, owners)).intersection(model.modules())
        if head is not None and not self.heads:
            raise ValueError(
                f"head is the format of a transformers model's output head, and this "
                f"{type(model).__name__} has none; choose layers with a filter instead"
            )
        if head is None and isinstance(model, nn.Linear):
            self.heads.clear()  # `format` was chosen for this very layer
        self.modules = dict(model.named_modules())
        self.layers: list[LayerReport] = []
        self.commits: list[Commit] = []
        # By module: its name, the format of each key, and the modules that share the weight.
        self.jobs: dict[nn.Module, tuple[str, dict[str, str], list[nn.Module]]] = {}
        self.holders: dict[Tensor, list[tuple[str, str]]] = defaultdict(list)
        for name, module in self.modules.items():
            for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                self.holders[parameter].append((name, key))
        self.excluded = peft_obstacles(model) | {
            module: _FILTERED
            for name, module in self.modules.items()
            if (is_linear(module) or _hf_experts.is_experts(module) or self._is_table(module))
            and filter is not None
            and not filter(module, name)
        }
        self.outcomes: dict[Tensor, Outcome] = {}
        self.formats: dict[Tensor, str] = {}  # of the float parameters that are replaced
        for name, module in self.modules.items():
            self._add(name, module)

    @property
    def slots(self) -> list[Slot]:
        return [(module, key) for module, (_, formats, _) in self.jobs.items() for key in formats]

    def encode(self, module: nn.Module, encode: Encode) -> None:
        name, formats, holders = self.jobs[module]
        with _naming(name):
            if "weight" not in formats:
                weights = [encode(k, _hf_experts.weight(module, k), x) for k, x in formats.items()]
                self.commits.append(
                    partial(become, module, _hf_experts.quantized(module, *weights))
                )
                return
            matrix = as_matrix(module, module.get_parameter("weight").detach())
            weight = encode("weight", matrix, formats["weight"])
        # A closure over self would be a cycle, and keep the float weights until a collection.
        quantized = nn.Parameter(weight, requires_grad=False)
        self.commits += [partial(hold, holder, quantized) for holder in holders]

    def _is_table(self, module: nn.Module) -> bool:
        """Whether it is an embedding that a mix takes, and that no Linear brings along."""
        if not isinstance(module, nn.Embedding) or (module, "weight") not in self.choices:
            return False
        holders = self.holders.get(module._parameters.get("weight"), [])  # type: ignore[arg-type]
        return not any(is_linear(self.modules[name]) for name, _ in holders)

    def _add(self, name: str, module: Any) -> None:
        if self._is_table(module):
            shape: tuple[int, ...] = (module.num_embeddings, module.embedding_dim)
            self.layers.append(LayerReport(name, shape, *self._linear(name, module)))
        elif is_linear(module):
            sizes = ("nf", "nx") if is_conv1d(module) else ("out_features", "in_features")
            shape = tuple(getattr(module, size) for size in sizes)
            self.layers.append(LayerReport(name, shape, *self._linear(name, module)))
        elif isinstance(module, QuantExperts):
            for key, w in module.named_parameters(name):
                if isinstance(w, QuantTensor):
                    self.layers.append(LayerReport(key, tuple(w.shape), w.format, _ALREADY))
        elif _hf_experts.is_experts(module):
            shapes = _hf_experts.shapes(module)
            for key, outcome in self._experts(name, module).items():
                self.layers.append(LayerReport(f"{name}.{key}".lstrip("."), shapes[key], *outcome))

    def _experts(self, name: str, module: nn.Module) -> dict[str, Outcome]:
        """One kernel runs both weights, so both are quantized or neither is."""
        fits = {
            key: self.choices.get((module, key)) or _fit(self.format, shape[-1])
            for key, shape in _hf_experts.shapes(module).items()
        }
        obstacle = self.excluded.get(module) or _hf_experts.obstacle(module)
        if any(len(self.holders[p]) > 1 for p in module.parameters()):
            obstacle = obstacle or "tied to another module"
        obstacle = obstacle or next((note for fit, note in fits.values() if fit is None), None)
        if obstacle:
            return dict.fromkeys(fits, (None, obstacle))
        self.jobs[module] = name, {key: str(format) for key, (format, _) in fits.items()}, []
        self.formats |= {getattr(module, f"{key}_proj"): str(fits[key][0]) for key in fits}
        return fits

    def _is_router(self, name: str) -> bool:
        path = name.split(".")
        return any(
            part in _ROUTER_NAMES and ".".join([*path[:depth], "experts"]) in self.modules
            for depth, part in enumerate(path)
        )

    def _obstacle(self, name: str) -> str | None:
        """Why the weight of this module cannot be quantized, if it cannot."""
        module = self.modules[name]
        if module in self.excluded:
            return self.excluded[module]
        if isinstance(module, nn.Embedding):
            return None if module.max_norm is None else "max_norm rewrites the weight"
        if type(module) is not nn.Linear and not is_conv1d(module):
            return f"{type(module).__name__} may use its weight in ways of its own"
        if "weight" not in module._parameters:
            return "its weight is computed, not a parameter"
        return "routers stay in floating point" if self._is_router(name) else None

    def _linear(self, name: str, module: nn.Linear | nn.Embedding) -> Outcome:
        if isinstance(held := module._parameters.get("weight"), QuantTensor):
            return held.format, _ALREADY
        if obstacle := self._obstacle(name):
            return None, obstacle
        if module.weight not in self.outcomes:
            self.outcomes[module.weight] = self._shared_weight(name, module.weight)
        return self.outcomes[module.weight]

    def _shared_weight(self, name: str, weight: Tensor) -> Outcome:
        """Quantizes `weight` once for all the modules that hold it, so that they stay tied."""
        holders = self.holders[weight]
        for other, key in holders:
            if obstacle := self._obstacle(other) if key == "weight" else f"it is its {key}":
                return None, f"tied to {other or 'the model'}: {obstacle}"
        if len({is_conv1d(self.modules[holder]) for holder, _ in holders}) > 1:
            return None, "tied to a layer that reads it transposed"
        matrix = as_matrix(self.modules[name], weight)
        is_head = any(self.modules[holder] in self.heads for holder, _ in holders)
        fit = _fit_head if is_head and self.head is None else _fit
        format, note = fit((is_head and self.head) or self.format, matrix.shape[-1])
        module = self.modules[name]
        if not (is_head and self.head):
            format, note = self.choices.get((module, "weight"), (format, note))
        if format is None:
            return None, note
        self.jobs[module] = name, {"weight": format}, [self.modules[path] for path, _ in holders]
        self.formats[weight] = format
        tied = "one weight for " + ", ".join(n for n, _ in holders) if len(holders) > 1 else ""
        return format, "; ".join(part for part in (note, tied) if part)
