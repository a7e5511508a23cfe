"""transformers' ContinuousBatchingManager, with our cache and our step under its scheduler."""

import copy
import operator
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor
from transformers.generation.continuous_batching.model_runner import ModelRunner
from transformers.generation.continuous_batching.requests import RequestState
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING
from transformers.generation.continuous_batching.utils import stream_context

from torchqkern.hf._batching.cache import sized_cache
from torchqkern.hf._batching.candidates import candidates
from torchqkern.hf._batching.layout import Settings, check_model, context_of, layout_of
from torchqkern.hf._batching.steps import Part, Steps

BLOCK_SIZE = 32
_USUAL_TOKENS = 32768  # of all requests together, when their lengths are not known
# These are for transformers' own graphs, or for torch.compile.
_UNSUPPORTED = (
    *("use_async_batching", "q_padding_interval_size", "kv_padding_interval_size"),
    *("varlen_compile_config", "decode_compile_config", "default_compile_level"),
    "max_blocks_per_request",
)


def _for_transformers(config: Any, hints: Any, device: torch.device) -> Any:
    """The config with our defaults, and without what we do in transformers' place."""
    if given := [name for name in _UNSUPPORTED if getattr(config, name)]:
        raise ValueError(
            f"{' and '.join(given)} cannot be set for a torchqkern model, which has graphs and "
            "block tables of its own"
        )
    if config.scheduler_type not in SCHEDULER_MAPPING:
        raise ValueError(
            f"scheduler_type must be one of {', '.join(SCHEDULER_MAPPING)}; got "
            f"{config.scheduler_type!r}"
        )
    tokens, requests = (512, 64) if device.type == "cpu" else (2048, 256)
    requests = min(requests, getattr(hints, "num_requests", 0) or requests)
    return replace(
        config,
        max_batch_tokens=config.max_batch_tokens or tokens,
        max_requests_per_batch=config.max_requests_per_batch or requests,
        max_blocks_per_request=0,
        use_cuda_graph=False,
    )


class _Runner(ModelRunner):
    """Runs the batch that the scheduler has made, and has its manager choose the tokens."""

    steps: Steps
    choose: Any

    def compute_batch(self, model: Any, batch_data: dict[str, Any]) -> None:
        io: Any = self.inputs_and_outputs
        futures = [future for future in io.requests_in_batch if future.query_length]
        parts = [
            Part(state.request_id, state.position_offset - count, count, future.has_new_token)
            for future in futures
            for state, count in [(future.state, future.query_length)]
        ]
        if self.cache.device.type == "cuda":  # where the inputs were written on another stream
            io.compute_stream.wait_stream(torch.cuda.current_stream(self.cache.device))
        with stream_context(io.compute_stream), torch.inference_mode():
            ids = batch_data["input_ids"][0]
            scores = self.steps(ids, parts)
            if not len(scores):
                return
            if self.choose is not None:
                states = [future.state for future in futures if future.has_new_token]
                io.output_ids[0, : len(scores)] = self.choose(scores, states)
                return
            scores = scores.float()
            if (few := candidates(scores, self.logit_processor.logits_processor)) is not None:
                scores = scores.gather(1, few)
            if self.logit_processor.do_processing:
                last = ids[batch_data["logits_indices"][: len(scores)]]
                scores = self.logit_processor(last, scores, batch_data["logits_processor_args"])
            self._sample(scores[None], io.output_ids)
            if few is not None:
                chosen = io.output_ids[0, : len(few), None]
                chosen.copy_(few.gather(1, chosen.long()))


class BatchManager(ContinuousBatchingManager):
    """It makes its cache at once, so that the caller gets any error, and not a thread's log.

    `choose(logits, states)`, if given, gives the next tokens in place of transformers' samplers.
    `context` bounds each request, if the model's own is not to.
    """

    batch_processor: Any

    def __init__(
        self,
        model: Any,
        generation_config: Any,
        config: Any,
        hints: Any,
        settings: Settings,
        choose: Any = None,
        context: int = 0,
    ) -> None:
        check_model(model)
        config = config or ContinuousBatchingConfig(page_size=BLOCK_SIZE)
        self.settings, self._choose, self._share = settings, choose, config.max_memory_percent
        self._use_graphs = config.use_cuda_graph is None or config.cuda_graph_booleans[1]
        self.context = context or context_of(model)
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        stock = _for_transformers(config, hints, model.device)
        super().__init__(model, copy.deepcopy(generation_config), stock, hints)
        self._demand = self._demand_of(hints)
        self.batch_processor = self._get_batch_processor()

    def _demand_of(self, hints: Any) -> tuple[int, int] | None:
        """How many requests of how many tokens to make room for; None for all that may be."""
        if hints is not None and hints.num_requests and hints.max_generated_length:
            requests = self.continuous_batching_config.max_requests_per_batch or 1
            tokens = hints.max_prompt_length + hints.max_generated_length
            return min(requests, hints.num_requests), min(tokens, self.context)
        if self.settings.max_bytes or self._share:
            return None
        tokens = _USUAL_TOKENS if self.context == sys.maxsize else self.context
        return -(-_USUAL_TOKENS // tokens), tokens

    def suits(self, hints: Any, settings: Settings) -> bool:
        """Whether a manager that was kept from an earlier call can serve this one."""
        if settings != self.settings:
            return False
        had, wanted = self._demand, self._demand_of(hints)
        return had is None or (wanted is not None and wanted[1] <= had[1])

    def switch_to_cb_friendly_attn(self, model: Any, auto_switch_to_flash: bool = True) -> None:
        """Ours is."""

    def _get_batch_processor(self) -> ContinuousBatchProcessor:
        if self.batch_processor is not None:
            return super()._get_batch_processor()  # which resets it
        model: Any = self.model
        config: Any = replace(self.continuous_batching_config, max_memory_percent=self._share)
        layers, limit = layout_of(model, self.settings), self.settings.max_bytes
        cache = sized_cache(layers, config, self.context, model.device, limit, self._demand)
        kind: Any = SCHEDULER_MAPPING[config.scheduler_type]
        scheduler = kind(cache, config.safety_margin, config.max_requests_per_batch)
        cache.max_tokens_read = 0  # or transformers would allocate an index for each cached token
        with torch.inference_mode(False):
            processor = ContinuousBatchProcessor(
                *(cache, model.config.get_text_config(), self.generation_config, config),
                *(self.logit_processor, self.input_queue, self.cancel_queue, self.output_router),
                *(self.background_thread_status, model.device, model.dtype, scheduler),
                self.distributed_helper,
            )
        cache.max_tokens_read = sys.maxsize  # and now that would limit a batch
        processor.model_runner = runner = _Runner(
            *(self.logit_processor, config, processor.inputs_and_outputs, cache),
            *(processor.do_sample, processor.return_logprobs),
        )
        runner.steps, runner.choose = Steps(model, cache, self._use_graphs), self._choose
        self._use_prefix_sharing = cache.use_prefix_sharing
        return processor

    def join(self, stop_trigger_time: float, timeout: float | None = None) -> None:
        self._wake_up_loop.set()  # an idle loop would sleep on for a tenth of a second
        super().join(stop_trigger_time, timeout)

    def _generation_loop_body(self, batch_processor: Any, bootstrapping: bool) -> bool:
        scheduler = batch_processor.scheduler
        # After an eviction, the scheduler waits for a request to finish, which a cancelled one
        # never does.
        if not scheduler.active_requests:
            scheduler.block_new_requests = False
        return super()._generation_loop_body(batch_processor, bootstrapping)

    def checked(self, input_ids: Any, max_new_tokens: int | None) -> list[int]:
        try:
            ids = [*map(operator.index, input_ids)]
        except TypeError:
            raise ValueError("a prompt must be a list of token ids") from None
        if not ids:
            raise ValueError("the prompt is empty")
        if min(ids) < 0 or max(ids) >= self.vocabulary:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise ValueError(f"token ids must be from 0 to {self.vocabulary - 1}, got {wrong}")
        if len(ids) >= self.context:
            raise ValueError(
                f"the prompt has {len(ids):,} tokens, and the context allows "
                f"{self.context:,} with the answer"
            )
        if max_new_tokens is not None and max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, got {max_new_tokens}")
        return ids

    def add_request(
        self,
        input_ids: list[int] | Tensor,
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        *args: Any,
        **options: Any,
    ) -> str | None:
        """A bad request fails alone, where in a step it would end all the others."""
        if max_new_tokens is None:
            max_new_tokens = self.generation_config.max_new_tokens
        try:
            ids = self.checked(input_ids, max_new_tokens)
        except ValueError as error:
            if request_id is None:
                with self._request_lock:
                    request_id = f"req_{self._request_counter}"
                    self._request_counter += 1
            children = [f"{request_id}__child#{i}" for i in range(self.num_return_sequences - 1)]
            for name in (request_id, *children):
                self.output_router.fail_and_deliver(RequestState(name, []), error)
            return request_id
        limit = max_new_tokens or self.context - len(ids)
        return super().add_request(ids, request_id, limit, *args, **options)
