"""Compares a quantized chat model with its BF16 self: memory, speed, KL divergence, an answer."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import torchqkern as tq
from benchmarks import options
from benchmarks.report import Report
from benchmarks.timing import Calls, race
from torchqkern.cli._scores import Scores
from torchqkern.cli._text import read_text

QUESTION = "Why is the sky blue? Answer in one sentence."
ANSWER_TOKENS = 48
DECODE_CONTEXT, DECODE_TOKENS = 64, 16

# English prose that every Python has: sections of the language reference.
DEFAULT_TEXT = "\n".join(topics[name] for name in ("objects", "execmodel", "exceptions", "types"))


def read_prompt(model: Any, ids: torch.Tensor) -> None:
    model(ids, logits_to_keep=1)


def decoder(model: Any, context: torch.Tensor, ids: torch.Tensor) -> Callable[[], None]:
    """Feeds given tokens one at a time after `context`, so that every model does the same steps."""
    renamed = "cache" in inspect.signature(model.forward).parameters
    keyword = "cache" if renamed else "past_key_values"
    filled = DynamicCache(config=model.config)
    model(context, **{keyword: filled})

    def decode() -> None:
        cache = copy.deepcopy(filled)
        for token in ids.split(1, dim=1):
            model(token, **{keyword: cache})

    return decode


def answer(model: Any, tokenizer: Any) -> str:
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False)
    return str(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))


def closeness(models: dict[str, Any], windows: torch.Tensor) -> dict[str, dict[str, float]]:
    """The mean KL divergence from the first model, in nats, and how often the top token is its."""
    scores = {name: Scores() for name in models}
    for ids in windows:
        base = None
        for name, model in models.items():
            logits = model(ids[None]).logits[0]
            base = logits if base is None else base
            scores[name].add(ids.roll(-1), logits, base)  # the targets count for neither figure
    return {
        name: {"KL": score["kl"].mean().item(), "same top": score["same top"].mean().item()}
        for name, score in scores.items()
    }


def speeds(
    models: dict[str, Any], ids: torch.Tensor, seconds: float
) -> dict[str, dict[str, float]]:
    """ids: (1, prompt tokens). Ratios are to the first model."""
    context, steps = ids[:, :DECODE_CONTEXT], ids[:, -DECODE_TOKENS:]
    prompts: dict[str, Calls] = {name: [partial(read_prompt, m, ids)] for name, m in models.items()}
    decodes: dict[str, Calls] = {name: [decoder(m, context, steps)] for name, m in models.items()}
    rows: dict[str, dict[str, float]] = {name: {} for name in models}
    for phase, contenders, tokens in (("prompt", prompts, ids), ("decode", decodes, steps)):
        timings = race(contenders, seconds)
        base = next(iter(timings.values()))
        for name, timing in timings.items():
            rows[name][f"{phase} tokens/s"] = tokens.numel() / timing.seconds
            rows[name][f"{phase} spread"] = timing.spread
            rows[name][f"{phase} ratio"] = base.seconds / timing.seconds
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = options.parser(__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--formats", nargs="+", type=options.format_name, default=["q4_k"])
    parser.add_argument("--prompt-tokens", type=options.positive, default=512)
    parser.add_argument("--windows", type=options.positive, default=4, help="prompts for the KL")
    parser.add_argument("--text", help="a file to take the prompts from")
    options.add_race(parser, seconds=3.0)
    args = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = read_text(args.text) if args.text else DEFAULT_TEXT
    ids, needed = tokenizer(text).input_ids, args.windows * args.prompt_tokens
    if len(ids) < needed:
        parser.error(f"--windows times --prompt-tokens is {needed}; the text has {len(ids)} tokens")
    windows = torch.tensor(ids[:needed]).view(args.windows, -1)

    with options.applied(args) as setting:
        load = partial(AutoModelForCausalLM.from_pretrained, args.model, dtype=torch.bfloat16)
        models = {name: load() for name in ("bf16", *args.formats)}
        for format in args.formats:
            tq.quantize_(models[format], format, head=format)
        answers = {name: answer(model, tokenizer) for name, model in models.items()}
        quality, speed = closeness(models, windows), speeds(models, windows[:1], args.seconds)

    columns = {"format": "", "MB": ".0f", "KL": ".4f", "same top": ".1%"}
    for phase in ("prompt", "decode"):
        columns |= {f"{phase} tokens/s": ".1f", f"{phase} spread": ".0%", f"{phase} ratio": ".2f"}
    report = Report(setting | {"model": args.model}, columns, args.json)
    for name, model in models.items():
        size = sum(parameter.nbytes for parameter in model.parameters()) / 1e6
        report.add(
            {"format": name, "MB": size, **quality[name], **speed[name], "answer": answers[name]}
        )
    print(f"\n> {QUESTION}", *(f"[{name}] {text}" for name, text in answers.items()), sep="\n")


if __name__ == "__main__":
    main()
