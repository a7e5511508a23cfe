"""Keeps a cache right under a RoPE that depends on the sequence's length.

LongRoPE turns all positions by its short factors up to the original context, and all by its long
ones past it. What was cached on one side of that switch is of no use on the other. transformers
notices this in Phi-3's `generate` alone, and then drops the cache that it was given for its own.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from torchqkern.nn._override import Override


def _ropes(config: Any) -> list[dict[str, Any]]:
    """Its RoPE's parameters, or those for each kind of layer."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [kind for kind in parameters.values() if isinstance(kind, dict)] or [parameters]


def rope_types(config: Any) -> set[str | None]:
    return {rope.get("rope_type") for rope in _ropes(config)}


def switch_of(config: Any) -> int | None:
    """The longest sequence that has the short factors, if there are long ones that differ."""
    ropes = (rope for rope in _ropes(config) if rope.get("short_factor") != rope.get("long_factor"))
    return next((rope["original_max_position_embeddings"] for rope in ropes), None)


def _is_concerned(config: Any) -> bool:
    """Phi-3 drops its cache at this attribute's length, whatever its RoPE is."""
    return switch_of(config) is not None or hasattr(config, "original_max_position_embeddings")


def _stale(switch: int) -> RuntimeError:
    return RuntimeError(
        f"this model's RoPE changes for the whole sequence once that passes {switch:,} tokens, so "
        "the cache no longer holds. Call its reset(), and give the model all the tokens at once"
    )


def _is_stale(cache: Any, switch: int, end: int, count: int) -> bool:
    """For `count` positions up to `end`, in a cache that has some. A crop can take it back."""
    return end - count <= switch if end > switch else getattr(cache, "_has_long_rope", False)


class Guard:
    """A QuantCache's: it refuses a call across the switch that nobody has seen to."""

    def __init__(self, switch: int | None) -> None:
        self.switch = switch
        self.cleared_for: int | None = None  # the length after the call that has been seen to

    @staticmethod
    def of(config: Any) -> "Guard | None":
        return Guard(switch_of(config)) if _is_concerned(config) else None

    def check(self, cache: Any, length: int, more: int) -> None:
        end = length + more
        if self.switch is None or self.cleared_for == end:
            return
        if length and _is_stale(cache, self.switch, end, more):
            raise _stale(self.switch)
        self.cleared_for, cache._has_long_rope = None, end > self.switch


def _clear_for(cache: Any, length: int) -> None:
    if isinstance(guard := getattr(cache, "rope", None), Guard):
        guard.cleared_for = length


class _Prepare(Override):
    """At the switch it has `generate` fill the same cache again."""

    name = "prepare_inputs_for_generation"

    def __call__(self, input_ids: Tensor, cache: Any = None, **options: Any) -> Any:
        model = self.owner()
        switch = switch_of(model.config)
        if cache is None:
            return self.original(input_ids, **options)
        past = int(cache.get_seq_length())
        count = options.get("next_sequence_length") or input_ids.shape[1]
        end = 0 if switch is None else _end(past + count, options)
        if switch is not None and past and _is_stale(cache, switch, end, count):
            whole, prompt = input_ids, options.get("inputs_embeds")
            if prompt is not None:
                whole = torch.cat([prompt, model.get_input_embeddings()(input_ids)], 1)
                options |= {"inputs_embeds": whole, "is_first_iteration": True}
            if whole.shape[1] != past + count:
                raise _stale(switch)
            cache.reset()
            options["next_sequence_length"] = None
        cache._has_long_rope = end > (switch or 0)
        _clear_for(cache, past + count)
        if cache.is_compileable:  # for which it makes the masks
            return self.original(input_ids, cache=cache, **options)
        return self.original(input_ids, **options) | {"cache": cache}


def _end(length: int, options: dict[str, Any]) -> int:
    """RoPE goes by the largest position, which padding can hold back."""
    positions = options.get("position_ids")
    return length if positions is None else int(positions[..., -1].max()) + 1


class _Drafts(Override):
    """One call checks a whole draft, and has one set of factors, so a draft ends at the switch."""

    name = "get_candidates"
    switch: int

    def __call__(self, input_ids: Tensor, *args: Any, **options: Any) -> Any:
        ids, logits = self.original(input_ids, *args, **options)
        room = self.switch - input_ids.shape[1]
        if room < 0:
            return ids, logits
        return ids[:, : self.switch], logits[:, :room] if room and logits is not None else None


class _Drafter(Override):
    name = "_get_candidate_generator"

    def __call__(self, *args: Any, **options: Any) -> Any:
        drafter, switch = self.original(*args, **options), switch_of(self.owner().config)
        if switch is not None and _Drafts.install(drafter):
            drafter.get_candidates.switch = switch
        return drafter


def follow(model: Any) -> None:
    """Makes a model's `generate` right across the switch, with whatever cache. Ignores all else."""
    if isinstance(model, GenerationMixin) and _is_concerned(model.config):  # type: ignore[attr-defined]
        _Prepare.install(model)
        _Drafter.install(model)


@contextmanager
def as_part_of(model: nn.Module, cache: Any, whole: int, length: int) -> Iterator[None]:
    """A call that ends at `length` turns its positions as those of a sequence of `whole` tokens."""

    def add_last(_: nn.Module, args: Any, options: dict[str, Any]) -> Any:
        def longer(positions: Tensor) -> Tensor:
            return torch.cat([positions, torch.full_like(positions[..., :1], whole - 1)], -1)

        if "position_ids" in options:
            return args, options | {"position_ids": longer(options["position_ids"])}
        return (args[0], longer(args[1]), *args[2:]), options

    def drop_last(_: nn.Module, args: Any, angles: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(x[..., :-1, :] for x in angles)

    _clear_for(cache, length)
    with ExitStack() as hooks:
        if whole > length and (switch_of(model.config) or "dynamic" in rope_types(model.config)):
            rotary = model.get_decoder().rotary_emb  # type: ignore[operator]
            hooks.enter_context(rotary.register_forward_pre_hook(add_last, with_kwargs=True))
            hooks.enter_context(rotary.register_forward_hook(drop_last))
        yield
