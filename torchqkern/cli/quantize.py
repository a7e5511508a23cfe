"""Quantize a float model, and save it as a GGUF file or in a folder."""

import argparse
import warnings
from pathlib import Path
from typing import Any

from torchqkern._formats import lookup
from torchqkern._recipes.importance import Importance
from torchqkern._recipes.quantize import quantize_
from torchqkern._weights.mixes import MIXES, main_format
from torchqkern.cli import _models, _options, _output
from torchqkern.cli._console import note, plain
from torchqkern.cli._models import Source
from torchqkern.nn._convert import formats_of
from torchqkern.nn._report import QuantizeReport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=_options.name, help="a GGUF file, a transformers folder or a hub name"
    )
    parser.add_argument("output", type=_options.name, help="a .gguf file, or a folder")
    parser.add_argument("format", type=_options.format_or_mix, help="such as q4_k_m, q8_0 or fp6")
    parser.add_argument(
        "--imatrix", type=_options.name, metavar="FILE", help="from imatrix, or from llama-imatrix"
    )
    parser.add_argument(
        "--output-tensor-type",
        type=_options.weight_format,
        metavar="FORMAT",
        help="of lm_head, and an embedding tied to it (default: no coarser than q6_k)",
    )
    parser.add_argument(
        "--leave-output-tensor",
        action="store_true",
        help="keep lm_head, and an embedding tied to it, in floating point",
    )
    _options.add_list(
        parser,
        "--exclude",
        type=_options.name,
        metavar="NAME",
        help="keep these modules in floating point, such as layers.0,down_proj",
    )
    parser.add_argument(
        "--dtype",
        type=_options.dtype,
        help="of what stays in floating point: bf16, f32 or f16 (default: the model's)",
    )
    parser.add_argument("-t", "--threads", **_options.threads_option())


def _float_model(args: argparse.Namespace, source: Source) -> Any:
    model = _models.load_on_demand(source, _options.DTYPES.get(args.dtype))
    if formats_of(model) or getattr(model.config, "quantization_config", None):
        raise ValueError(f"{source} is quantized already; start from the float model")
    return model


def _quantize(
    args: argparse.Namespace, source: Source, model: Any, importance: Importance | None
) -> QuantizeReport:
    from torchqkern.hf.quantizer.quantizer import leaving_out

    filter, head = leaving_out(model, _left_out(args)), args.output_tensor_type
    report = quantize_(model, args.format, filter, importance=importance, head=head)
    _models.check_quantized(model, source, args.format)
    return report


def _left_out(args: argparse.Namespace) -> list[str]:
    return [*(args.exclude or []), *["lm_head"] * args.leave_output_tensor]


def _to_file(args: argparse.Namespace, source: Source, importance: Importance | None) -> Any:
    from torchqkern.hf import save_gguf
    from torchqkern.hf.gguf.export import check_exportable

    model, tokenizer = _float_model(args, source), None
    if not source.is_gguf:
        check_exportable(model, tokenizer := _models.load_tokenizer(source))
    report = _quantize(args, source, model, importance)
    with _output.unwinding_when_terminated():
        save_gguf(model, _output.new_file(args.output), tokenizer=tokenizer)
    return report


def _to_folder(
    args: argparse.Namespace, source: Source, importance: Importance | None, folder: Path
) -> Any:
    from torchqkern.hf import TorchqkernConfig

    if source.is_gguf or importance is not None or args.format in MIXES:
        report = _quantize(args, source, model := _float_model(args, source), importance)
    else:  # one weight at a time
        head, left_out = args.output_tensor_type, _left_out(args)
        config = TorchqkernConfig(args.format, head=head, modules_to_not_convert=left_out)
        model = _models.load_pretrained(source, _options.DTYPES.get(args.dtype, "auto"), config)
        report = model.hf_quantizer.report
    model.save_pretrained(folder)
    try:
        tokenizer = _models.load_tokenizer(source)
    except ValueError as error:
        warnings.warn(f"{args.output} gets no tokenizer: {error}", stacklevel=1)
    else:
        tokenizer.save_pretrained(folder)
    return report


def run(args: argparse.Namespace) -> int:
    source, output = _models.find(args.model), Path(args.output).expanduser()
    if Path(source.path, "adapter_config.json").exists():  # transformers would save it alone
        raise ValueError(f"{source} has an adapter; merge it into the float model first")
    if args.output_tensor_type and "lm_head" in _left_out(args):
        raise ValueError(
            "--output-tensor-type quantizes lm_head, which --leave-output-tensor or --exclude "
            "keeps in floating point; give one of them"
        )
    if is_file := output.suffix.lower() == ".gguf":
        for name in filter(None, (main_format(args.format), args.output_tensor_type)):
            if lookup(name).is_fpx:
                raise ValueError(f"GGUF has no FPx format such as {name}; write a folder")
        _output.new_file(args.output)
    earlier = [] if is_file else _output.earlier_files(output)
    importance = Importance.load(args.imatrix) if args.imatrix else None
    if importance is not None and not importance.batches:
        note("--imatrix has no text, so there is no error feedback; see imatrix --keep-text")
    with _models.transformers_ready(args.verbose, args.threads):
        if is_file:
            report = _to_file(args, source, importance)
        else:
            with _output.replacing(output, earlier) as folder:  # first, to fail before the work
                report = _to_folder(args, source, importance, folder)
    print(plain(f"{report}\nsaved in {output}"))
    return 0
