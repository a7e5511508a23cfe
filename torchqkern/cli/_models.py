"""Finds and loads the model and the tokenizer that a command names."""

import gc
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from torchqkern._recipes.quantize import quantize_
from torchqkern._weights.mixes import MIXES, main_format
from torchqkern.cli import _devices, _hub
from torchqkern.cli._console import plain, reason
from torchqkern.cli._devices import CPU, has_bf16
from torchqkern.cli._options import AS_STORED, DTYPES
from torchqkern.nn._convert import formats_of
from torchqkern.nn._hf_experts import is_experts
from torchqkern.nn.experts import QuantExperts


@dataclass(frozen=True)
class Source:
    """A GGUF file, here or in a hub repository; or a transformers folder or hub name."""

    path: str
    filename: str | None = None

    def __str__(self) -> str:
        return self.path if self.filename is None else f"{self.path}/{self.filename}"

    @property
    def is_gguf(self) -> bool:
        return self.filename is not None or Path(self.path).is_file()


def find(name: str) -> Source:
    """What cannot be a hub name is never looked for on the hub."""
    path = Path(name).expanduser()
    if not path.exists():
        if (
            name.lower().endswith(".gguf")
            or name.startswith((".", "/", "~"))
            or name.count("/") > 1
        ):
            raise FileNotFoundError(f"{name} does not exist")
        return Source(name)
    if path.is_dir() and not any(path.glob("*config.json")):
        files = sorted(path.glob("*.gguf"))
        advice = f"; name a GGUF file in it, such as {files[0]}" if files else ""
        raise FileNotFoundError(f"{name} is a folder without a model's config.json{advice}")
    if not path.is_dir() and not path.is_file():
        raise ValueError(f"{name} must be a GGUF file or a folder, and is a pipe or a device")
    if path.is_file() and find_spec("gguf") is not None:
        from torchqkern._gguf import GgufFile

        with GgufFile(path):  # so that a bad header does not wait for transformers to be imported
            pass
    return Source(str(path))


def sources(models: list[str], repository: str | None, files: list[str]) -> list[Source]:
    """From --model, --hf-repo and --hf-file."""
    if repository is None and files:
        raise ValueError("--hf-file needs --hf-repo, the repository that has the file")
    if repository is not None and not Path(repository).expanduser().is_dir():
        repository, _, quant = repository.partition(":")
        files = files or [_hub.choose_file(repository, quant)]
    elif repository is not None and not files:
        raise ValueError(f"--hf-repo needs --hf-file, since {repository} is a folder")
    if not models and not files:
        raise ValueError("name a model with --model, or with --hf-repo")
    return [*map(find, models), *(Source(str(repository), file) for file in files)]


def source_of(args: Any) -> Source:
    if args.model and args.hf_repo:
        raise ValueError("give --model or --hf-repo, not both")
    files = [args.hf_file] if args.hf_file else []
    return sources([args.model] if args.model else [], args.hf_repo, files)[0]


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))


def _import_transformers() -> None:
    """Its objects last, and the collector would walk them again and again, at exit too."""
    if "torchqkern.hf" in sys.modules:
        return
    gc.disable()
    try:
        import torchqkern.hf  # noqa: F401  (registers the quantizer and the attention)
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def transformers_ready(verbose: bool, threads: int | None = None) -> Iterator[None]:
    """Imports transformers, and keeps its log and its progress bars out of pipes and errors."""
    if find_spec("transformers") is None:
        raise ImportError("this command needs transformers: run `pip install 'torchqkern[hf]'`")
    _import_transformers()
    from huggingface_hub import logging as hub_logging
    from transformers import logging as transformers_logging

    def bar(factory: Any, args: Any, options: dict[str, Any]) -> Any:
        quiet = {"leave": False, "disable": not sys.stderr.isatty()}
        return factory(*args, **options | quiet)

    levels = {log: log.get_verbosity() for log in (transformers_logging, hub_logging)}
    formatters = {h: h.formatter for log in levels for h in log.get_logger().handlers}
    hook, threads_before = transformers_logging.set_tqdm_hook(bar), torch.get_num_threads()
    torch.set_num_threads(threads or threads_before)
    for log, level in levels.items():
        log.set_verbosity(level if verbose else logging.CRITICAL)
    for handler in formatters:
        handler.setFormatter(_PlainFormatter())
    try:
        yield
    finally:
        for log, level in levels.items():
            log.set_verbosity(level)
        for handler, formatter in formatters.items():
            handler.setFormatter(formatter)
        transformers_logging.set_tqdm_hook(hook)
        torch.set_num_threads(threads_before)


@contextmanager
def _loading(what: object) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # transformers, safetensors and the hub share no narrower class
        raise ValueError(f"cannot load {what}: {reason(error)}") from error


def load_config(source: Source) -> Any:
    from transformers import AutoConfig

    where = "" if Path(source.path).exists() else ", which is no file or folder, from the hub"
    with _loading(f"{source}{where}"):
        return AutoConfig.from_pretrained(source.path, trust_remote_code=False)


def _layer_count(source: Source) -> int:
    from torchqkern.hf.gguf.load import layer_count

    if source.is_gguf:
        return layer_count(source.path, source.filename)
    return load_config(source).get_text_config().num_hidden_layers


def device_for(source: Source, named: torch.device | None, gpu_layers: int | None) -> torch.device:
    """From --device and --n-gpu-layers. A model's layers are all on one device."""
    if gpu_layers == 0:
        return CPU
    device = named or _devices.default()
    if gpu_layers is None or gpu_layers < 0:
        return device
    if device == CPU:
        warnings.warn("--n-gpu-layers does nothing, since the model runs on the CPU", stacklevel=1)
    elif gpu_layers < (layers := _layer_count(source)):
        raise ValueError(
            f"--n-gpu-layers {gpu_layers} would split the {layers} layers of {source} between "
            "devices; give 0 or all, or save the GPU's memory with --cpu-moe"
        )
    return device


def load_pretrained(
    source: Source, dtype: torch.dtype | str, quantization: Any = None, device: torch.device = CPU
) -> Any:
    from transformers import AutoModelForCausalLM

    options = {} if quantization is None else {"quantization_config": quantization}
    if getattr(load_config(source), "quantization_config", None) and options:
        raise ValueError(f"{source} is quantized already; start from the float model")
    if device != CPU:
        options["device_map"] = device
    with _loading(source):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source.path,
            dtype=dtype,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU it would fetch code from the hub
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported here, and not in the log
            **options,
        )
        model, report = loaded
        # transformers fills such weights at random.
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"it lacks {len(missing)} of the model's weights, as {missing[0]}")
        if mismatched := sorted(report["mismatched_keys"]):
            name, found, expected = mismatched[0]
            raise ValueError(f"{name} is {tuple(found)}, and its config says {tuple(expected)}")
    if quantization is not None:
        check_quantized(model, source, quantization.format)
    _warn_of_unused(sorted(report["unexpected_keys"]), source)
    return model


def _warn_of_unused(unused: list[str], source: Source) -> None:
    if unused:
        warnings.warn(f"{len(unused)} weights of {source} are unused, as {unused[0]}", stacklevel=1)


def load_on_demand(source: Source, dtype: torch.dtype | None) -> Any:
    """For `quantize_` and `Importance.measure` alone, which read a float model layer by layer.

    A dtype of None is a folder's own, and FP32 for a GGUF file, which rounds none of its tensors.
    """
    from torchqkern.hf._on_demand import open_pretrained, safetensors_of
    from torchqkern.hf.gguf.load import open_gguf

    if source.is_gguf:
        return open_gguf(source.path, source.filename, dtype or torch.float32)
    config = load_config(source)
    has_adapter = Path(source.path, "adapter_config.json").exists()
    if has_adapter or getattr(config, "quantization_config", None):
        return load_pretrained(source, dtype or "auto")
    with _loading(source):
        if files := safetensors_of(source.path):
            model, unused = open_pretrained(source.path, config, files, dtype)
            _warn_of_unused(unused, source)
            return model
    model = load_pretrained(source, dtype or "auto")
    warnings.warn(f"{source} has no safetensors files, so it is held whole", stacklevel=1)
    return model


def load_model(
    source: Source, format: str, dtype: str | None, device: torch.device, cpu_moe: bool
) -> Any:
    """Not yet optimized. A dtype of None is BF16 where the device has it.

    Weights go to the device as they are read, unless it might not hold them as they then are:
    a float GGUF model that is to be quantized, or a folder whose experts are to stay behind.
    """
    from torchqkern.hf import TorchqkernConfig, load_gguf

    kind = DTYPES[dtype or ("bf16" if has_bf16(device) else "f16")]
    gguf = partial(load_gguf, source.path, kind, filename=source.filename, optimize=False)
    if source.is_gguf and format == AS_STORED:
        return gguf(device=device, cpu_moe=cpu_moe)
    if source.is_gguf:
        model = gguf()
        if formats_of(model):
            raise ValueError(f"--format is for a float model; {source} is quantized already")
        quantize_(model, format)
        check_quantized(model, source, format)
    else:
        quantization = None if format == AS_STORED else TorchqkernConfig(format)
        model = load_pretrained(source, kind, quantization, CPU if cpu_moe else device)
        if not cpu_moe:
            return model
    if cpu_moe:
        _keep_experts_on_cpu(model, source)
    return model.to(device)


def _keep_experts_on_cpu(model: Any, source: Source) -> None:
    for name, module in model.named_modules():
        if is_experts(module):
            raise ValueError(
                f"--cpu-moe keeps quantized experts on the CPU, and {name} of {source} is in "
                "floating point; give a --format that it fits"
            )
    experts = [module for module in model.modules() if isinstance(module, QuantExperts)]
    if not experts:
        warnings.warn(f"--cpu-moe does nothing, since {source} has no experts", stacklevel=1)
    for module in experts:
        module.keep_on_cpu = True


def check_quantized(model: Any, source: Source, format: str) -> None:
    weights = formats_of(model)
    if not weights:
        raise ValueError(f"{source} has no Linear layer or expert that {format} can hold")
    total = sum(parameter.numel() for parameter in model.parameters())
    weights["floating point"] = total - weights.total()
    if (head := model.get_output_embeddings()) is not None:
        weights -= formats_of(head)  # its format is its own by design
    planned = [name for name in weights if name.endswith("_k")] if format in MIXES else [format]
    if weights and (most := weights.most_common(1)[0][0]) not in planned:
        format = main_format(format)
        warnings.warn(
            f"{weights[most] / weights.total():.0%} of the weights are in {most}, and "
            f"{weights[format] / weights.total():.0%} in {format}",
            stacklevel=1,
        )


def load_tokenizer(source: Source) -> Any:
    from transformers import AutoTokenizer

    from torchqkern.hf import load_gguf_tokenizer

    if source.is_gguf:
        return load_gguf_tokenizer(source.path, filename=source.filename)
    load_config(source)  # whose errors say more of a wrong name than the tokenizer's
    with _loading(f"the tokenizer of {source}"):
        tokenizer = AutoTokenizer.from_pretrained(source.path, trust_remote_code=False)
        if not tokenizer.encode("a", add_special_tokens=False):
            raise ValueError("it has no vocabulary")  # transformers makes one up, without files
    return tokenizer
