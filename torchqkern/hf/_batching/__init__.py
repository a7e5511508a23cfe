"""Continuous batching: `generate_batch` and its kin on a paged cache in KV formats.

transformers' part of it is imported at the first use.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import GenerationMixin

from torchqkern._formats import kv_name
from torchqkern._kv.checks import integer
from torchqkern._kv.encoding import Rotate, rotated
from torchqkern.hf._attention import NAME
from torchqkern.hf._batching.layout import Settings, check_model
from torchqkern.nn._override import Override


class InitBatching(Override):
    """All of transformers' ways into continuous batching get their manager from this method."""

    name = "init_continuous_batching"
    settings = Settings()

    def __call__(
        self,
        generation_config: Any = None,
        continuous_batching_config: Any = None,
        workload_hints: Any = None,
    ) -> Any:
        from torchqkern.hf._batching.manager import BatchManager

        model = self.owner()
        is_ours = model.config._attn_implementation == NAME
        if (kept := getattr(model, "_cached_continuous_batching_manager", None)) is not None:
            if is_ours != isinstance(kept, BatchManager):
                model.destroy_cached_continuous_batching_manager()
            elif is_ours and kept.suits(workload_hints, self.settings):
                return kept
            elif is_ours:
                model.destroy_cached_continuous_batching_manager()
        if not is_ours:
            return self.original(generation_config, continuous_batching_config, workload_hints)
        generation = generation_config or model.generation_config
        config = continuous_batching_config or getattr(
            generation, "continuous_batching_config", None
        )
        return BatchManager(model, generation, config, workload_hints, self.settings)


@contextmanager
def batching(
    model: Any,
    key_format: str | int | None = None,
    value_format: str | int | None = None,
    *,
    max_bytes: int | None = None,
    rotate: Rotate = None,
) -> Iterator[None]:
    """Within this, the model's `generate_batch` has a KV cache of these formats and this cap.

    A format is a name or a GGML type number, and the model's dtype unless given. `rotate` is
    KVCache's. A manager that is made within it keeps these settings.
    """
    if hasattr(model, "get_base_model"):  # peft's wrapper hands generate_batch on to this
        model = model.get_base_model()
    if not isinstance(model, GenerationMixin):
        raise TypeError(
            f"model must be a transformers model that generates, got {type(model).__name__}"
        )
    settings = Settings(
        None if key_format is None else kv_name(key_format, "key_format"),
        None if value_format is None else kv_name(value_format, "value_format"),
        None if max_bytes is None else integer(max_bytes, "max_bytes", 1),
        rotate,
    )
    rotated(rotate, *settings.formats(model.dtype))  # type: ignore[attr-defined]
    check_model(model)
    if not InitBatching.install(model):
        raise NotImplementedError("another library has replaced this model's continuous batching")
    method = vars(model)[InitBatching.name]
    before, method.settings = method.settings, settings
    try:
        yield
    finally:
        method.settings = before
