"""Runs a model over one sequence of tokens, in batches, with a KV cache."""

import copy
import warnings
from bisect import bisect_right
from typing import Any

import torch
from torch import Tensor

from torchqkern._architectures import ARCHITECTURES
from torchqkern.cli._options import DTYPE_NAMES


def speed_up(model: Any, optimize: bool) -> bool:
    """Gives the model what it can take of our attention and `optimize_`; tells if it took both."""
    from torchqkern.hf import optimize_
    from torchqkern.hf._attention import NAME

    if optimize and model.config.model_type in ARCHITECTURES:
        optimize_(model)
        return True
    if optimize:
        warnings.warn(
            f"optimize_ takes no {model.config.model_type} model, so transformers' slower layers "
            "run; --no-optimize asks for them",
            stacklevel=1,
        )
    if model.is_backend_compatible():
        model.set_attn_implementation(NAME)
    return False


def trained_context(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def check_context(model: Any, tokens: int, what: str) -> None:
    """RoPE has an angle for any position; a table of positions ends."""
    trained = trained_context(model)
    if trained is not None and tokens > trained:
        message = f"{what} is {tokens:,} tokens, and the model was trained for {trained:,}"
        if not getattr(model.config.get_text_config(), "rope_parameters", None):
            raise ValueError(message)
        warnings.warn(message, stacklevel=1)


class Engine:
    """A cache type of None is the model's dtype. Call its methods under inference_mode."""

    def __init__(self, model: Any, type_k: str | None, type_v: str | None, ubatch: int) -> None:
        from torchqkern.hf._attention import NAME
        from torchqkern.hf._long_rope import switch_of

        self.model, self.ubatch, self._switch = model, ubatch, switch_of(model.config)
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        own = DTYPE_NAMES[model.dtype]
        self.type_k, self.type_v = type_k or own, type_v or own
        self.has_our_cache = model.config._attn_implementation == NAME
        if not self.has_our_cache and (self.type_k, self.type_v) != (own, own):
            raise self._lacks_cache("--cache-type-k or --cache-type-v")
        self.clear()

    def _lacks_cache(self, option: str) -> ValueError:
        return ValueError(
            f"a {self.model.config.model_type} model keeps its own attention and cache, so it "
            f"cannot take {option}"
        )

    def _capacity(self, layer: Any, tokens: int) -> int:
        """A sliding layer needs room for its window, a batch, and KVCache's margin of a half."""
        window = layer.sliding_window
        return tokens if window is None else min(tokens, window + window // 2 + self.ubatch)

    def _layers(self) -> list[Any]:
        return self.cache.quant_layers if self.has_our_cache else []

    def clear(self, reserve: int = 0, whole: int = 0) -> None:
        """Starts a new sequence, whose cache does not grow during its first `reserve` tokens.

        Its first `whole` tokens get the results of one pass over them all, however they are fed.
        """
        from torchqkern.hf import QuantCache
        from torchqkern.hf._replay import arm

        self._reserve, self._whole, self._fed = reserve, whole, 0
        self._history: list[Tensor] = []  # for as long as RoPE may yet switch
        self.cache: Any = None
        if self.has_our_cache:
            self.cache = QuantCache(self.model.config, self.type_k, self.type_v)
            self.cache.is_private = True
        arm(self.cache, self.model.device)
        for layer in self._layers():
            layer.reserved = self._capacity(layer, reserve)

    def tokens_within(self, nbytes: int, option: str) -> int:
        """The longest sequence for which `clear` reserves at most `nbytes`."""
        if not self.has_our_cache:
            raise self._lacks_cache(option)
        self.clear(reserve=1)
        self.forward(torch.zeros(1, dtype=torch.int64))  # a layer learns its heads from its input
        rows = [(layer, layer.rows.pool.nbytes) for layer in self._layers() if layer.rows]

        def reserved(tokens: int) -> int:
            return sum(row * self._capacity(layer, tokens) for layer, row in rows)

        return bisect_right(range(1, 2**31), nbytes, key=reserved)

    def forward(self, ids: Tensor, keep: int = 1) -> Tensor:
        """Appends ids (tokens,), and gives the logits (keep, vocabulary) of the last of them."""
        from torchqkern.hf import _long_rope

        end, switch = max(self._whole, self._fed + len(ids)), self._switch
        if switch is not None and end <= switch:
            self._history.append(ids)
        elif self._history:  # the cache holds keys with the short factors
            history = torch.cat(self._history)
            self.clear(self._reserve, end)
            for batch in self.batches(history):
                self.forward(batch)
        with _long_rope.as_part_of(self.model, self.cache, end, self._fed + len(ids)):
            tokens = ids[None].to(self.model.device, non_blocking=True)
            output = self.model(tokens, cache=self.cache, use_cache=True, logits_to_keep=keep)
        self.cache, self._fed = output.cache, self._fed + len(ids)
        return output.logits[0, -keep:]

    def snapshot(self) -> "Engine":
        """One that goes on from here, with a cache of its own."""
        other = copy.copy(self)
        other.cache, other._history = copy.deepcopy(self.cache), list(self._history)
        return other

    def batches(self, ids: Tensor) -> tuple[Tensor, ...]:
        return ids.split(self.ubatch) if len(ids) else ()

    def check_ids(self, ids: list[int]) -> None:
        if max(ids) >= self.vocabulary:
            raise ValueError(
                f"the tokenizer gave token {max(ids):,}, and the model has {self.vocabulary:,}"
            )
