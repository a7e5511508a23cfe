"""What generation gains from optimize_: our cache by default, graphs, and `generate_batch`."""

import sys
import weakref
from collections.abc import Mapping
from typing import Any

from transformers import DynamicCache, GenerationMixin, TextStreamer

from torchqkern._formats import KV_DTYPES
from torchqkern._kv.step import MIN_CAPACITY
from torchqkern.hf import _long_rope
from torchqkern.hf._attention import NAME
from torchqkern.hf._batching import InitBatching
from torchqkern.hf._cache import QuantCache
from torchqkern.hf._replay import DecoderForward, Replay, arm, decoder_of
from torchqkern.hf._snapshot import has_hook, obstacle
from torchqkern.nn._override import Override

_FORMATS = {dtype: format for format, dtype in KV_DTYPES.items()}
_CALLBACKS = ["logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"]
_CALLBACKS += ["assistant_model", "custom_generate"]


def _disarm(cache: "weakref.ref[QuantCache]", replay: "weakref.ref[Replay]") -> None:
    """An interrupted call ends with its traceback, which may be during a later call."""
    if (alive := cache()) is not None and alive.replay is replay():
        alive.replay = None


def _fills(model: Any, cache: Any) -> bool:
    """A QuantCache would take a pruned model's unused layers for an interrupted call."""
    indices = {vars(module).get("layer_idx") for module in model.modules()}
    return indices.issuperset(range(len(cache.layers)))


def _runs_alone(model: Any, given: Mapping[str, Any]) -> bool:
    """Whether no code of the user's runs during a `generate`, which has these local variables."""
    streamer = given.get("streamer")
    methods = (value for value in vars(model).values() if callable(value))
    return (
        given.keys() >= {"streamer", *_CALLBACKS}
        and not any(given[name] for name in _CALLBACKS)
        and (streamer is None or type(streamer) is TextStreamer)
        and all(isinstance(method, Override) for method in methods)
        and not has_hook(model)
        and obstacle(model) is None
    )


class _PrepareCache(Override):
    name = "_prepare_cache_for_generation"

    def __call__(self, config: Any, inputs: dict[str, Any], *args: Any, **options: Any) -> Any:
        """`config` is this one call's GenerationConfig, and `inputs` are the model's."""
        model, given = self.owner(), inputs.get("cache")
        result = self.original(config, inputs, *args, **options)
        is_default = given is None and config.cache_implementation is None
        is_ours = model.config._attn_implementation == NAME and model.dtype in _FORMATS
        made = inputs.get("cache")
        if is_default and is_ours and type(made) is DynamicCache and _fills(model, made):
            inputs["cache"] = QuantCache(model.config, *[_FORMATS[model.dtype]] * 2)
            if config.is_assistant:
                inputs["cache"].activate_past_recording()
            elif model.device.type == "cpu" and not config.return_dict_in_generate:
                inputs["cache"].is_private = _runs_alone(model, sys._getframe(1).f_locals)
                for layer in inputs["cache"].quant_layers:  # a short cache would move all the time
                    layer.reserved = int(min(config.max_length, MIN_CAPACITY))
        # An assistant is called for a few tokens at a time, with a cache that no user sees.
        cache: Any = inputs.get("cache")
        until = 0 if config.is_assistant else config.max_length
        if type(cache) is QuantCache and not config.is_assistant:
            cache.replay = None  # which an interrupted call may have left
        is_armed = not config.disable_compile and arm(cache, model.device, until)
        if is_armed and not config.is_assistant:  # the graph holds the weights, so it ends with us
            weakref.finalize(config, _disarm, weakref.ref(cache), weakref.ref(cache.replay))
        return result


class _IsCompiled(Override):
    """For a compiled step, `generate` queues the next before it looks whether to stop."""

    name = "_valid_auto_compile_criteria"

    def __call__(self, inputs: dict[str, Any], config: Any) -> bool:
        cache = inputs.get("cache")
        is_replayed = type(cache) is QuantCache and cache.replay is not None
        return bool(self.original(inputs, config)) or is_replayed


class _CompiledCall(Override):
    name = "get_compiled_call"

    def __call__(self, *config: Any, **named: Any) -> Any:
        model = self.owner()

        def call(*args: Any, **inputs: Any) -> Any:
            # Ours, or one that was put in its place since, as prefix tuning does.
            is_eager = not getattr(inputs.get("cache"), "is_compileable", True)
            forward = model if is_eager else self.original(*config, **named)
            return forward(*args, **inputs)

        return call


def speed_up_generate(model: Any) -> None:
    """Ignores all but a transformers model that generates."""
    if isinstance(model, GenerationMixin):
        _long_rope.follow(model)
        if DecoderForward.install(decoder_of(model)) and _CompiledCall.install(model):
            _IsCompiled.install(model)
        _PrepareCache.install(model)
        InitBatching.install(model)
