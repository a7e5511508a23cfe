"""Quantize a transformers model, and save it in a folder."""

import argparse
import warnings
from pathlib import Path

from torchqkern.cli import _models, _options, _output
from torchqkern.cli._console import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=_options.name, help="a transformers folder or a hub name")
    parser.add_argument("output", type=_options.name, help="the folder to write")
    parser.add_argument("format", type=_options.weight_format, help="such as q4_k, q8_0 or fp6")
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


def run(args: argparse.Namespace) -> int:
    source, output = _models.find(args.model), Path(args.output).expanduser()
    if source.is_gguf:
        raise ValueError(f"{source} is a file; quantize takes a transformers folder or a hub name")
    if Path(source.path, "adapter_config.json").exists():  # transformers would save it alone
        raise ValueError(f"{source} has an adapter; merge it into the float model first")
    left_out = (args.exclude or []) + ["lm_head"] * args.leave_output_tensor
    if args.output_tensor_type and "lm_head" in left_out:
        raise ValueError(
            "--output-tensor-type quantizes lm_head, which --leave-output-tensor or --exclude "
            "keeps in floating point; give one of them"
        )
    earlier = _output.earlier_files(output)
    with _models.transformers_ready(args.verbose, args.threads):
        from torchqkern.hf import TorchqkernConfig

        config = TorchqkernConfig(
            args.format, head=args.output_tensor_type, modules_to_not_convert=left_out
        )
        with _output.replacing(output, earlier) as folder:  # first, to fail before the work
            model = _models.load_pretrained(source, _options.DTYPES.get(args.dtype, "auto"), config)
            model.save_pretrained(folder)
            try:
                tokenizer = _models.load_tokenizer(source)
            except ValueError as error:
                warnings.warn(f"{output} gets no tokenizer: {error}", stacklevel=1)
            else:
                tokenizer.save_pretrained(folder)
    print(plain(f"{model.hf_quantizer.report}\nsaved in {output}"))
    return 0
