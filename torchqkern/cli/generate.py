"""Answer or continue a prompt, and stream the text."""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import torch

from torchqkern.cli import _devices, _models, _options, _sampling
from torchqkern.cli._console import mebibytes, note, progress
from torchqkern.cli._engine import Engine, check_context, speed_up, trained_context
from torchqkern.cli._options import integer
from torchqkern.cli._stream import Streamer
from torchqkern.cli._text import BLOCK, read_text, token_ids

# A limit on the sequence, in tokens, and the words for what sets it.
Limit = tuple[int, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("-p", "--prompt")
    prompt.add_argument("-f", "--file", help="a file with the prompt, or - for standard input")
    system = parser.add_mutually_exclusive_group()
    system.add_argument("-sys", "--system-prompt", metavar="PROMPT")
    system.add_argument("-sysf", "--system-prompt-file", metavar="FILE")
    template = parser.add_mutually_exclusive_group()
    template.add_argument(
        "-no-cnv",
        "--no-conversation",
        action="store_true",
        help="continue the prompt as it is, without the model's chat template",
    )
    template.add_argument(
        "--chat-template-file", metavar="FILE", help="a Jinja template to use for the model's"
    )
    parser.add_argument(
        "-n",
        "--n-predict",
        "--predict",
        type=integer(-1),
        default=-1,
        metavar="N",
        help="the most tokens to generate (default: -1, until an end token or a full context)",
    )
    parser.add_argument(
        "-c",
        "--ctx-size",
        type=integer(0),
        default=0,
        metavar="N",
        help="the most tokens of prompt and answer (default: 0, the model's context)",
    )
    parser.add_argument(
        "--kv-memory",
        type=_options.size,
        metavar="SIZE",
        help="the most memory for the KV cache, such as 256M; the context shrinks to fit",
    )
    _options.add_model_options(parser)
    _sampling.add_arguments(parser)


def _text(given: str | None, path: str | None, option: str) -> str | None:
    if given is not None and any("\ud800" <= letter <= "\udfff" for letter in given):
        raise ValueError(f"{option} is not {sys.getfilesystemencoding().upper()} text")
    return given if path is None else read_text(path)


def _chat(
    tokenizer: Any, prompt: str, system: str | None, template: str | None, is_chat: bool
) -> Callable[..., Any] | None:
    """`apply_chat_template` for the prompt, or None if that is to be continued as it is."""
    from torchqkern.hf._chat import apply_template

    if not is_chat or not (template or tokenizer.chat_template):
        if system is not None:
            cause = "this model has none" if is_chat else "--no-conversation turns it off"
            raise ValueError(f"a system prompt needs a chat template, and {cause}")
        return None
    messages = [{"role": "system", "content": system}] * (system is not None)
    messages.append({"role": "user", "content": prompt})
    options = {"chat_template": template, "add_generation_prompt": True, "return_dict": False}
    return partial(apply_template, tokenizer, messages, **options)


def _no_room(count: str, limit: Limit) -> ValueError:
    return ValueError(
        f"the prompt has {count} tokens, and {limit[1]} allows {limit[0]:,} with the answer"
    )


def _refuse_a_huge_prompt(tokenizer: Any, text: str, limit: Limit) -> None:
    """Before all of it is tokenized at once."""
    most = limit[0] + BLOCK
    blocks = (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))
    if len(text) > most and list(islice(token_ids(tokenizer, blocks), most, most + 1)):
        raise _no_room(f"over {most:,}", limit)


@torch.inference_mode()
def _limit(engine: Engine, args: argparse.Namespace) -> Limit:
    check_context(engine.model, args.ctx_size, "--ctx-size")
    limits = [(args.ctx_size, "--ctx-size")]
    if not args.ctx_size:
        limits = [(trained_context(engine.model) or sys.maxsize, "the model's context")]
    if args.kv_memory is not None:
        limits.append((engine.tokens_within(args.kv_memory, "--kv-memory"), "--kv-memory"))
    return min(limits)


def _rate(name: str, tokens: int, seconds: float) -> str:
    speed = f", {tokens / seconds:,.1f} tokens/s" if tokens else ""
    return f"{name}: {tokens:,} token{'s' * (tokens != 1)}{speed}"


@torch.inference_mode()
def _answer(
    engine: Engine, tokenizer: Any, ids: list[int], room: Limit, args: argparse.Namespace
) -> None:
    limit, cause = room
    wanted = sys.maxsize if args.n_predict == -1 else len(ids) + args.n_predict
    # A cache that grows takes up to half as much again, so one under a cap is made whole.
    engine.clear(reserve=0 if args.kv_memory is None else min(wanted, limit), whole=len(ids))
    ends = _sampling.end_tokens(engine.model, tokenizer)
    never = _sampling.suppressed_tokens(engine.model)
    sample, streamer = _sampling.Sampler(args, ends, never), Streamer(tokenizer)

    with progress("prompt", len(ids), "token") as bar:
        start = time.perf_counter()
        for batch in engine.batches(torch.tensor(ids)):
            logits = engine.forward(batch)[0]
            _devices.wait(logits.device)
            bar.update(len(batch))
        report = [_rate("prompt", len(ids), time.perf_counter() - start)]

    history, steps, start = list(ids), 0, time.perf_counter()
    try:
        while len(history) < min(wanted, limit):
            if len(history) > len(ids):
                logits = engine.forward(torch.tensor(history[-1:]))[0]
                steps += 1
            token = sample(logits, history)
            if token in ends:
                break
            history.append(token)
            streamer.put(token)
        report.append(_rate("decode", steps, time.perf_counter() - start))
    finally:
        streamer.end()
    if len(history) == limit < wanted:
        note(f"stopped at {limit:,} tokens, which fill {cause}")
    if engine.has_our_cache:
        report.append(
            f"KV cache: {engine.type_k}/{engine.type_v}, {mebibytes(engine.cache.nbytes)}"
        )
    if (device := engine.model.device) != _devices.CPU:
        report.append(f"{device}: {_devices.name(device)}")
    print("; ".join(report), file=sys.stderr)


def run(args: argparse.Namespace) -> int:
    source = _models.source_of(args)
    prompt = _text(args.prompt, args.file, "--prompt")
    system = _text(args.system_prompt, args.system_prompt_file, "--system-prompt")
    template = _text(None, args.chat_template_file, "--chat-template-file")
    if not prompt:
        raise ValueError("the prompt is empty")
    if template == "":
        raise ValueError(f"the chat template in {args.chat_template_file} is empty")
    with _models.transformers_ready(args.verbose, args.threads):
        tokenizer = _models.load_tokenizer(source)
        chat = _chat(tokenizer, prompt, system, template, not args.no_conversation)
        text = chat(tokenize=False) if chat else prompt  # a bad template fails before the load
        device = _models.device_for(source, args.device, args.n_gpu_layers)
        model = _models.load_model(source, args.format, args.dtype, device, args.cpu_moe)
        speed_up(model, args.optimize)
        engine = Engine(
            model,
            args.cache_type_k,
            args.cache_type_v,
            _options.pass_size(args.ubatch_size, args.batch_size),
        )
        limit = _limit(engine, args)
        _refuse_a_huge_prompt(tokenizer, text, limit)
        ids = chat() if chat else tokenizer.encode(prompt)
        if not ids:
            raise ValueError("the prompt makes no token")
        if len(ids) >= limit[0]:
            raise _no_room(f"{len(ids):,}", limit)
        engine.check_ids(ids)
        if source.is_gguf:
            _sampling.follow_file(args, model.generation_config)
        _answer(engine, tokenizer, ids, limit, args)
    return 0
