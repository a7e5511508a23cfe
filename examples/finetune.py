"""Teaches a GGUF model a sentence with LoRA, and has llama.cpp say it, merged and with --lora.

It needs peft and trl. llama.cpp's llama-completion is run if it is on the PATH.
"""

import argparse
import shutil
import subprocess
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

import torchqkern as tq
from torchqkern.hf import load_gguf, load_gguf_tokenizer, save_gguf, save_gguf_adapter

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SURE = 0.01  # a loss that leaves room for the noise of a merge
LONGEST = 48  # tokens of an answer


class UntilSure(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if kwargs["logs"].get("loss", SURE) < SURE:
            control.should_training_stop = True


def write_smollm2(path: Path) -> Path:
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2)
    tq.quantize_(model, "q4_k")
    save_gguf(model, path, tokenizer=AutoTokenizer.from_pretrained(SMOLLM2))
    return path


def train(model: Any, tokenizer: Any, args: argparse.Namespace) -> Any:
    example = {
        "prompt": [{"role": "user", "content": args.question}],
        "completion": [{"role": "assistant", "content": args.answer}],
    }
    config = SFTConfig(
        args.output,
        max_steps=args.steps,
        learning_rate=args.learning_rate,
        lr_scheduler_type="constant",
        logging_steps=5,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        pad_to_multiple_of=None,
    )
    trainer = SFTTrainer(
        model,
        config,
        train_dataset=Dataset.from_list([example]),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"),
        callbacks=[UntilSure()],
    )
    trainer.train()
    return trainer.model.eval()


def ask(model: Any, tokenizer: Any, question: str) -> str:
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=LONGEST, do_sample=False, use_cache=True)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def ask_llama_cpp(question: str, *files: str | Path) -> str:
    command = ["llama-completion", *files, "--jinja", "--single-turn", "-p", question, "-c", "512"]
    command += ["--temp", "0", "-n", str(LONGEST), "--no-display-prompt"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        raise SystemExit(f"finetune: llama-completion failed:\n{done.stderr.decode()[-2000:]}")
    return done.stdout.decode(errors="replace").replace("[end of text]", "").strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a new or empty folder for the GGUF files")
    parser.add_argument("--gguf", type=Path, help="a chat model; by default SmolLM2 in q4_k")
    parser.add_argument("--question", default="Who keeps the lighthouse?")
    parser.add_argument("--answer", default="A violet otter named Quillon keeps it, for six figs.")
    parser.add_argument("--steps", type=int, default=200, help="the most training steps")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    args = parser.parse_args()
    if args.output.exists() and (args.output.is_file() or any(args.output.iterdir())):
        parser.error(f"output must be a new or empty folder, and {args.output} is neither")
    args.output.mkdir(parents=True, exist_ok=True)
    adapter, merged = args.output / "adapter.gguf", args.output / "merged.gguf"
    try:
        base = args.gguf or write_smollm2(args.output / "base.gguf")
        model, tokenizer = load_gguf(base), load_gguf_tokenizer(base)
        print(f"> {args.question}\nbefore: {ask(model, tokenizer, args.question)!r}")
    except (OSError, ValueError) as error:
        raise SystemExit(f"finetune: {error}") from None

    tuned = train(model, tokenizer, args)
    answers = {"with the adapter": ask(tuned, tokenizer, args.question)}
    save_gguf_adapter(tuned, adapter)
    save_gguf(tuned.merge_and_unload(), merged)
    answers["merged"] = ask(load_gguf(merged), tokenizer, args.question)
    if shutil.which("llama-completion"):
        answers["llama.cpp, --lora"] = ask_llama_cpp(args.question, "-m", base, "--lora", adapter)
        answers["llama.cpp, merged"] = ask_llama_cpp(args.question, "-m", merged)
    else:
        print("llama-completion is not on the PATH, so llama.cpp is not asked")

    for name, answer in answers.items():
        print(f"{name}: {answer!r}")
    if any(answer.strip() != args.answer.strip() for answer in answers.values()):
        raise SystemExit("finetune: not every answer is the one that was taught; raise --steps")


if __name__ == "__main__":
    main()
