"""What a new process meets with `load_gguf` and a plain `model.generate`, printed as JSON."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.memory import ScratchMeter
from benchmarks.options import positive
from benchmarks.timing import check
from torchqkern.cli import _devices
from torchqkern.hf import load_gguf

SHORT_PROMPT, CHECKED_TOKENS = 16, 6
TOLERANCE = 0.15  # the two round differently, which can change a token's experts


def _seconds(device: torch.device, call: Callable[[], object]) -> float:
    _devices.wait(device)
    start = time.perf_counter()
    call()
    _devices.wait(device)
    return time.perf_counter() - start


def generate(model: Any, prompt_tokens: int, new_tokens: int, **options: Any) -> Any:
    """Greedily, and to the last token: each is compared with an end token that never comes."""
    ids = torch.randint(vocabulary := model.config.vocab_size, (1, prompt_tokens)).to(model.device)
    options |= {"do_sample": False, "eos_token_id": vocabulary, "pad_token_id": vocabulary}
    return model.generate(ids, max_new_tokens=new_tokens, **options)


def _measure(model: Any, args: argparse.Namespace) -> dict[str, Any]:
    def seconds(prompt_tokens: int, new_tokens: int) -> float:
        return _seconds(args.device, partial(generate, model, prompt_tokens, new_tokens))

    figures: dict[str, Any] = {"first token": seconds(SHORT_PROMPT, 1)}
    figures["first graph"] = seconds(SHORT_PROMPT, 3)
    figures["rates"] = [args.n_gen / seconds(1, args.n_gen) for _ in range(args.repetitions)]
    seconds(args.longest_prompt, args.n_gen)  # for the peak of memory
    return figures


@torch.no_grad()
def check_steps(model: Any, load: Callable[..., Any]) -> None:
    """Steps of `generate`, against one pass through transformers' own layers."""
    options = {"output_logits": True, "return_dict_in_generate": True}
    output = generate(model, SHORT_PROMPT, CHECKED_TOKENS, **options)
    stock = load(optimize=False)(output.sequences[:, :-1], logits_to_keep=CHECKED_TOKENS)
    check("generate", torch.cat(output.logits), stock.logits[0].float(), TOLERANCE)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--device", type=_devices.parse, required=True)
    for name in ("--threads", "--n-gen", "--longest-prompt", "--repetitions"):
        parser.add_argument(name, type=positive, required=True)
    args = parser.parse_args(argv)

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    on_cuda = args.device.type == "cuda"
    peak = (
        partial(torch.cuda.max_memory_reserved, args.device) if on_cuda else ScratchMeter().highest
    )
    dtype = torch.bfloat16 if _devices.has_bf16(args.device) else torch.float16
    load = partial(load_gguf, args.file, dtype, device=args.device)
    model = load()
    figures = _measure(model, args) | {"peak bytes": peak()}
    check_steps(model, load)  # last, since it would use up the first use, and holds a second model
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
