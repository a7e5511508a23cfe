"""Runs a model on all of a calibration one layer at a time, to see what each weight is given.

Only the hidden states between two layers are kept, and only one layer need be in memory. Each
layer's other arguments come from a first pass, in which the layers do nothing.
"""

import inspect
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchqkern._architectures.names import decoder_of
from torchqkern._recipes.roles import owner_of
from torchqkern._weights.tensor import QuantTensor
from torchqkern.nn._hf_models import heads_of

# A layer's attribute, if its weights are on the meta device: a function that reads them.
READ_WEIGHTS = "_read_weights"

Observer = Callable[[nn.Module, list[Any]], None]  # given a module, and its arguments in order
Call = tuple[tuple[Any, ...], dict[str, Any]]


class _Enough(Exception):
    """Ends a forward pass once all that is wanted has been seen."""


def stack_of(model: nn.Module) -> list[nn.Module]:
    """The decoder's layers: the list with the most parameters."""
    owner = owner_of(model)
    root = decoder_of(owner) if owner is not None else model
    lists = [module for module in root.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda x: sum(p.numel() for p in x.parameters()), default=[]))


@contextmanager
def _forward(module: nn.Module, stand_in: Callable[..., Any] | None) -> Iterator[None]:
    """With None, the module has its class's own."""
    own = vars(module).pop("forward", None)
    try:
        vars(module).update({} if stand_in is None else {"forward": stand_in})
        yield
    finally:
        vars(module).pop("forward", None)
        vars(module).update({} if own is None else {"forward": own})


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def _resident(layer: nn.Module, released: Collection[nn.Module]) -> Iterator[None]:
    """A layer that is read on demand has its weights. The matrices of `released` then go again."""
    if (read := vars(layer).get(READ_WEIGHTS)) is None:
        yield
        return
    read()
    yield
    for module in filter(released.__contains__, layer.modules()):
        for key, weight in module._parameters.items():
            if weight is not None and not key.endswith("bias"):
                module._parameters[key] = nn.Parameter(weight.to("meta"))


@contextmanager
def _in_fp32(layer: nn.Module) -> Iterator[None]:
    """On most CPUs, torch's 16-bit products are many times slower."""
    narrow = [(p, p.data) for p in layer.parameters() if p.is_floating_point()]
    try:
        for parameter, values in narrow:
            is_quantized = isinstance(values, QuantTensor)
            parameter.data = values.to(torch.float32) if is_quantized else values.float()
        yield
    finally:
        for parameter, values in narrow:
            parameter.data = values


@contextmanager
def _observing(modules: Collection[nn.Module], observe: Observer) -> Iterator[None]:
    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if kwargs:
            args = inspect.signature(module.forward).bind(*args, **kwargs).args
        observe(module, list(args))

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def _stop(*_: Any, **__: Any) -> None:
    raise _Enough


class _Runner:
    def __init__(self, model: nn.Module, batches: Collection[Tensor]) -> None:
        self.owner = owner_of(model)
        self.model = model if self.owner is None else self.owner
        self.stack, self.batches = stack_of(model), batches
        self.calls: list[list[Call]] = []  # by batch, then by layer
        self.hidden: list[Tensor] = []  # by batch

    def run(self, ids: Tensor) -> None:
        devices = (p.device for p in self.model.parameters() if not p.is_meta)
        options = {} if self.owner is None else {"use_cache": False}
        with suppress(_Enough):
            self.model(ids.to(next(devices, ids.device)), **options)

    def record(self) -> bool:
        """Tells whether each layer is given just what the one before it gave."""
        given: list[Any] = []

        def idle(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            given.append((layer, args[0] if args else None))
            self.calls[-1].append((args[1:], kwargs))
            return _stop() if layer is self.stack[-1] or not args else args[0]

        with ExitStack() as stand_ins:
            for layer in self.stack:
                stand_ins.enter_context(_forward(layer, partial(idle, layer)))
            for ids in self.batches:
                given.clear()
                self.calls.append([])
                try:
                    self.run(ids)
                except (IndexError, TypeError, ValueError, RuntimeError):
                    if not given:
                        raise
                    return False  # it expects more of a layer than its hidden states
                if [layer for layer, _ in given] != self.stack or not given:
                    return False
                if not all(isinstance(x, Tensor) and x is given[0][1] for _, x in given):
                    return False
                self.hidden.append(given[0][1])
        return True

    def advance(self, index: int) -> None:
        layer, dtype = self.stack[index], self.hidden[0].dtype
        with ExitStack() as changes:
            changes.enter_context(_forward(layer, None))  # a fused one calls no projection
            if self.hidden[0].is_cpu:
                changes.enter_context(_in_fp32(layer))
            for batch, x in enumerate(self.hidden):
                args, kwargs = self.calls[batch][index]
                x = layer(x.float() if x.is_cpu else x, *args, **kwargs)
                self.hidden[batch] = x.to(dtype)

    def around(self) -> None:
        """What comes before and after the layers, up to the head's input."""
        heads = [] if self.owner is None else heads_of(self.owner)
        for ids, last in zip(self.batches, self.hidden, strict=True):
            with ExitStack() as stand_ins:
                for layer in self.stack:
                    stand_ins.enter_context(_forward(layer, lambda *_, last=last, **__: last))
                for head in (head for head in heads if not any(head.children())):
                    stand_ins.enter_context(_forward(head, _stop))
                self.run(ids)

    def whole(self, last: nn.Module | None) -> None:
        with ExitStack() as changes:
            for layer in self.stack:
                changes.enter_context(_forward(layer, None))
            if last is not None:
                changes.enter_context(last.register_forward_hook(_stop))
            for ids in self.batches:
                self.run(ids)


def layer_by_layer(
    model: nn.Module,
    targets: Collection[nn.Module],
    batches: Collection[Tensor],
    observe: Observer,
    is_small: bool = False,
) -> Iterator[list[nn.Module]]:
    """Yields the targets of each layer, and last all others, once they have seen all `batches`.

    Until the next is asked for, they have their weights. If what `observe` keeps `is_small`, a
    model that cannot be run layer by layer is run just once.
    """
    runner = _Runner(model, batches)
    groups = [[x for x in layer.modules() if x in targets] for layer in runner.stack]
    inside = set().union(*groups)
    outside = [module for module in targets if module not in inside]
    with _evaluating(runner.model):
        is_chain = not batches or runner.record()
    if not is_chain:
        for layer in runner.stack:
            vars(layer).get(READ_WEIGHTS, lambda: None)()
        if is_small:
            steps: list[Any] = [(list(targets), None)]
        else:
            steps = [*zip(groups, runner.stack, strict=True), *(([x], None) for x in outside)]
        if len(steps) > 8:
            warnings.warn(
                f"the layers of this {type(runner.model).__name__} cannot be run one by one, so it "
                "is run from its start for each, which is slow",
                stacklevel=4,
            )
        for group, last in steps:
            with _evaluating(runner.model), _observing(group, observe):
                runner.whole(last)
            yield group
        return
    for index, (layer, group) in enumerate(zip(runner.stack, groups, strict=True)):
        with _resident(layer, set(group)):
            if batches:
                with _evaluating(layer), _observing(group, observe):
                    runner.advance(index)
            yield group
    if batches and outside:
        with _evaluating(runner.model), _observing(outside, observe):
            runner.around()
    yield outside
