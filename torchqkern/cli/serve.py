"""Serve a model to many clients at once, with OpenAI's API."""

import argparse
import socket
from importlib.util import find_spec
from pathlib import PurePath

from torchqkern.cli import _models, _options, _sampling
from torchqkern.cli._engine import speed_up
from torchqkern.cli._options import integer
from torchqkern.cli._text import read_text

_PACKAGES = ("fastapi", "uvicorn", "openai")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host",
        type=_options.name,
        default="127.0.0.1",
        help="the address to listen on (default: 127.0.0.1, which only this machine reaches)",
    )
    parser.add_argument(
        "--port",
        type=integer(0, 65535),
        default=8080,
        metavar="N",
        help="0 takes a free one (default: 8080)",
    )
    parser.add_argument(
        "-a",
        "--alias",
        type=_options.name,
        metavar="NAME",
        help="the model's name in requests (default: that of its file or folder, or its hub name)",
    )
    parser.add_argument(
        "-c",
        "--ctx-size",
        type=integer(0),
        default=0,
        metavar="N",
        help="the most tokens of one request's prompt and answer (default: 0, the model's context)",
    )
    parser.add_argument(
        "-np",
        "--parallel",
        type=integer(1, 4096),
        metavar="N",
        help="the most requests in one forward pass (default: 64 on the CPU, and else 256)",
    )
    parser.add_argument(
        "--kv-memory",
        type=_options.size,
        metavar="SIZE",
        help="the memory of the KV cache that all requests share, such as 4G (default: enough for "
        "32,768 tokens or one full context, within half of the free memory)",
    )
    parser.add_argument(
        "--chat-template-file", metavar="FILE", help="a Jinja template to use for the model's"
    )
    _options.add_model_options(parser)
    _sampling.add_arguments(parser)


def _bound(host: str, port: int) -> socket.socket:
    """Taken before the model is loaded, which may be long."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise ValueError(f"cannot listen on {host}, port {port}: {cause}") from error


def _name_of(source: _models.Source) -> str:
    is_local = source.is_gguf or source.path.startswith((".", "/")) or source.path.count("/") != 1
    return (PurePath(str(source)).name if is_local else None) or str(source)


def run(args: argparse.Namespace) -> int:
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise ImportError(
            f"serve needs {', '.join(missing)}: run `pip install 'torchqkern[serve]'`"
        )
    source = _models.source_of(args)
    template = args.chat_template_file and read_text(args.chat_template_file)
    if template == "":
        raise ValueError(f"the chat template in {args.chat_template_file!r} is empty")
    if args.kv_memory == 0:
        raise ValueError("--kv-memory must be more than 0")
    with (
        _bound(args.host, args.port) as listener,
        _models.transformers_ready(args.verbose, args.threads),
    ):
        from torchqkern.cli._server import serve

        tokenizer = _models.load_tokenizer(source)
        tokenizer.chat_template = template or tokenizer.chat_template
        device = _models.device_for(source, args.device, args.n_gpu_layers)
        model = _models.load_model(source, args.format, args.dtype, device, args.cpu_moe)
        speed_up(model, args.optimize)
        if source.is_gguf:
            _sampling.follow_file(args, model.generation_config)
        serve(args.alias or _name_of(source), model, tokenizer, args, listener)
    return 0
