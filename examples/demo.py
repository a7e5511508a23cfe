"""Quantizes and fuses a small chat model, streams its answer, and compares it with BF16."""

import argparse
import time
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import torchqkern as tq
from torchqkern.hf import TorchqkernConfig, optimize_


@dataclass(frozen=True)
class Run:
    weight_bytes: int
    rate: float

    def __str__(self) -> str:
        speed = f"{self.rate:6.1f} tokens/s, counting the prompt's time"
        return f"{self.weight_bytes / 1e6:7.1f} MB of weights  {speed}"


def answer(model: torch.nn.Module, tokenizer: AutoTokenizer, prompt: str, tokens: int) -> Run:
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    ).to(model.device)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    with torch.inference_mode():
        model.generate(**inputs, max_new_tokens=2, do_sample=False)  # warms up
        start = time.perf_counter()
        ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, streamer=streamer)
        rate = (ids.shape[1] - inputs["input_ids"].shape[1]) / (time.perf_counter() - start)
    return Run(sum(p.nbytes for p in model.parameters()), rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="q4_k_m", help="a mix or a format")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--prompt", default="What is the capital of France, and what is it like?")
    parser.add_argument("--tokens", type=int, default=64, help="the longest answer")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error(f"--tokens must be at least 1, got {args.tokens}")
    try:
        TorchqkernConfig(args.format)  # fails before the download, not after it
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    except (OSError, ValueError) as error:
        raise SystemExit(f"demo: {error}") from None
    if tokenizer.chat_template is None:
        raise SystemExit(f"demo: --model must be a chat model; {args.model} has no chat template")

    place = f"{torch.get_num_threads()} threads" if args.device == "cpu" else args.device
    print(f"{args.model} on {place}\n> {args.prompt}\n\n[bf16]")
    before = answer(model.to(args.device), tokenizer, args.prompt, args.tokens)

    start = time.perf_counter()
    report = tq.quantize_(model, args.format)
    print(f"\n{report}\nQuantizing took {time.perf_counter() - start:.1f} s.")
    try:
        print(optimize_(model))
    except ValueError as error:  # an architecture that it does not know
        print(f"The layers are transformers' own: {error}")
    print(f"\n[{args.format}]")
    after = answer(model, tokenizer, args.prompt, args.tokens)

    print(f"\n{'bf16':>9}{before}\n{args.format:>9}{after}")


if __name__ == "__main__":
    main()
