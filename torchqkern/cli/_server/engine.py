"""The model as transformers' handlers see it. A thread of this process batches its requests."""

import argparse
import asyncio
import itertools
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.cli.serving.model_manager import EngineClient
from transformers.cli.serving.utils import EngineDeadError, GenerationState, Modality
from transformers.generation.continuous_batching.utils import drain_queue

from torchqkern.cli import _options, _sampling
from torchqkern.cli._server import stops
from torchqkern.cli._server.sampling import RequestSampler, choose
from torchqkern.hf._batching.layout import Settings, context_of
from torchqkern.hf._batching.manager import BLOCK_SIZE, BatchManager
from torchqkern.hf._chat import apply_template


class Engine(EngineClient):
    """`args` are the command's, and hold the sampling of a request that does not give its own."""

    modality, use_cb, process_running, managed_process = Modality.LLM, True, True, None

    def __init__(self, name: str, model: Any, tokenizer: Any, args: argparse.Namespace) -> None:
        if args.ctx_size > (context := context_of(model)):
            raise ValueError(f"--ctx-size must be at most {context:,}, got {args.ctx_size:,}")
        self.model_id, self.processor, self.args = name, tokenizer, args
        self.model_config, self.generation_config = model.config, model.generation_config
        self.generation_state = GenerationState(continuous_batching=True)
        # For chats: a folder's template also runs within limits of time and memory.
        self.for_chats = SimpleNamespace(
            processor=SimpleNamespace(apply_chat_template=partial(apply_template, tokenizer)),
            modality=self.modality,
            use_cb=True,
        )
        self._ends = _sampling.end_tokens(model, tokenizer)
        self._never = _sampling.suppressed_tokens(model)
        self._samplers: dict[str, RequestSampler] = {}
        self._names = map(str, itertools.count())
        config = ContinuousBatchingConfig(
            page_size=BLOCK_SIZE,
            max_batch_tokens=_options.pass_size(args.ubatch_size, args.batch_size),
            max_requests_per_batch=args.parallel,
        )
        settings = Settings(args.cache_type_k, args.cache_type_v, args.kv_memory)
        self.manager = BatchManager(
            model, GenerationConfig(), config, None, settings, self._choose, args.ctx_size
        )
        self.cache = self.manager.batch_processor.cache
        self.longest: int = self.cache.longest

    @property
    def is_dead(self) -> bool:  # type: ignore[override]
        return self.manager.background_thread_status.fatal_error is not None

    def _choose(self, logits: Tensor, states: list[Any]) -> Tensor:
        return choose(logits, [self._samplers.get(state.request_id) for state in states])

    def _limit(self, inputs: Any, request: dict[str, Any]) -> None:
        """In place, since the handler compares the answer's length with it."""
        room = self.longest - len(inputs["input_ids"])
        request["max_new_tokens"] = min(request["max_new_tokens"] or room, room)

    async def generate_non_streaming(
        self, inputs: Any, generation_kwargs: dict[str, Any]
    ) -> tuple[str, int, list[int]]:
        self._limit(inputs, generation_kwargs)
        text, length, ids = await super().generate_non_streaming(inputs, generation_kwargs)
        return stops.before(text, generation_kwargs["stop"]), length, ids

    def generate_streaming(
        self, inputs: Any, generation_kwargs: dict[str, Any], response_parser: Any = None
    ) -> tuple[Any, Any]:
        self._limit(inputs, generation_kwargs)
        queue, streamer = super().generate_streaming(inputs, generation_kwargs, response_parser)
        if generation_kwargs["stop"]:
            streamer._queue = stops.Trimmer(queue, generation_kwargs["stop"])  # type: ignore[assignment]
        return queue, streamer

    async def _send_request(self, method: str, args: Any, streamer: Any = None) -> list[int]:
        """The answer's tokens. When a client leaves this is cancelled, and frees its blocks."""
        (inputs, request), manager, name = args, self.manager, next(self._names)
        ids, router = inputs["input_ids"], manager.output_router
        outputs: asyncio.Queue[Any] = asyncio.Queue()
        watch = stops.Watch(self.processor, request["stop"])
        sampler = RequestSampler(request["sampling"], ids, self._ends, self._never)
        try:
            self._samplers[name] = sampler
            manager.register_result_handler(name, outputs.put_nowait)
            limit = request["max_new_tokens"]
            if not manager.add_request(ids, name, limit, streaming=True, eos_token_id=self._ends):
                raise EngineDeadError("the server is stopping")
            while True:
                output = await outputs.get()
                if (error := output.error or sampler.error) is not None:
                    raise EngineDeadError(str(error))  # which is answered with 503
                token = output.generated_tokens[-1]
                if streamer is not None:
                    streamer.put_token(token)
                if watch.ends_at(token) or output.is_finished():
                    return output.generated_tokens
        finally:
            manager.cancel_request(name)
            self._samplers.pop(name, None)
            with router._lock:
                router.result_handlers.pop(name, None)
            drain_queue(router.output_queue)  # tokens that came for requests that had ended
