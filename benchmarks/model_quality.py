"""Quantizes one model here and with llama-quantize, and measures how far its predictions move.

Both start from one F16 GGUF file and one importance file. llama-quantize must be on the PATH.
"""

import argparse
import io
import shutil
import subprocess
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchqkern as tq
from benchmarks import options
from benchmarks.format_quality import logits_of, row_for
from benchmarks.model import DEFAULT_TEXT
from benchmarks.report import Report
from torchqkern import cli
from torchqkern.hf import load_gguf, save_gguf

QUANTIZERS = ["llama-quantize", "ours", "no-feedback", "no-importance"]
TOKENS = 512  # in a chunk


def run(*words: object) -> None:
    with redirect_stdout(io.StringIO()):
        if status := cli.main([*map(str, words), "-t", str(torch.get_num_threads())]):
            raise SystemExit(status)


def prepare(args: argparse.Namespace, folder: Path) -> None:
    if not (base := folder / "f16.gguf").exists():
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float16)
        save_gguf(model, base, tokenizer=AutoTokenizer.from_pretrained(args.model))
    if not (imatrix := folder / "imatrix.gguf").exists():
        size = ("-c", TOKENS, "--chunks", args.calibration_chunks)
        run("imatrix", "-m", base, "-f", args.calibration, "-o", imatrix, "--keep-text", *size)
    tq.Importance.load(imatrix).save(folder / "sums.gguf")


def quantized(folder: Path, mix: str, quantizer: str) -> Path:
    if (path := folder / f"{mix}-{quantizer}.gguf").exists():
        return path
    imatrix = folder / ("imatrix.gguf" if quantizer == "ours" else "sums.gguf")
    words = ["--imatrix", str(imatrix)] * (quantizer != "no-importance")
    words.append(str(folder / "f16.gguf"))
    if quantizer == "llama-quantize":
        name, draft = "q2_k" if mix == "q2_k_m" else mix, path.with_suffix(".part")
        words += [str(draft), name, str(torch.get_num_threads())]
        subprocess.run([quantizer, *words], capture_output=True, check=True)
        draft.rename(path)
    else:
        run("quantize", *words, path, mix)
    return path


def main(argv: list[str] | None = None) -> None:
    parser = options.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", type=Path, required=True, metavar="TEXT_FILE")
    parser.add_argument("--calibration-chunks", type=options.positive, default=8)
    parser.add_argument("--chunks", type=options.positive, default=4, help="that are scored")
    parser.add_argument("--mixes", nargs="+", default=["q4_k_m", "q3_k_m"])
    parser.add_argument("--quantizers", nargs="+", choices=QUANTIZERS, default=QUANTIZERS)
    parser.add_argument("--folder", type=Path, help="keep this model's files here, and reuse them")
    args = parser.parse_args(argv)
    if "llama-quantize" in args.quantizers and not shutil.which("llama-quantize"):
        parser.error("llama-quantize is not on the PATH")

    ids = AutoTokenizer.from_pretrained(args.model)(DEFAULT_TEXT).input_ids
    if len(ids) < (needed := args.chunks * TOKENS):
        parser.error(f"--chunks needs {needed} tokens; the text has {len(ids)}")
    chunks = torch.tensor(ids[:needed]).view(-1, TOKENS)
    with options.applied(args) as setting, tempfile.TemporaryDirectory() as scratch:
        (folder := args.folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        prepare(args, folder)
        bases = logits_of(load_gguf(folder / "f16.gguf", torch.float32), chunks)
        columns = {"mix": "", "quantizer": "14", "MB": ".2f", "KL": ".4f", "same top": ".1%"}
        report = Report(setting | {"model": args.model, "tokens": needed}, columns, args.json)
        for mix in args.mixes:
            for quantizer in args.quantizers:
                path = quantized(folder, mix, quantizer)
                row = row_for(load_gguf(path, torch.float32), chunks, bases)
                size = {"MB": path.stat().st_size / 1e6}
                report.add({"mix": mix, "quantizer": quantizer} | row | size)


if __name__ == "__main__":
    main()
