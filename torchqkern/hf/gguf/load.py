"""load_gguf and load_gguf_tokenizer. They import the `gguf` package when they are called."""

from __future__ import annotations

import importlib.util
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch

from torchqkern._backends.layout import check_device
from torchqkern._weights.tensor import check_dtype
from torchqkern.distributed._collectives import checked_group
from torchqkern.hf._attention import NAME
from torchqkern.hf._batching import InitBatching
from torchqkern.hf.decoder.optimize import optimize_

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from transformers import PreTrainedModel, PreTrainedTokenizerFast

    from torchqkern._gguf import GgufFile

Location = str | os.PathLike[str]


def _download(repository: str, names: list[str], revision: str | None) -> str:
    """The path of the first file; the hub's cache puts the others beside it."""
    from huggingface_hub import hf_hub_download

    paths = []
    for name in names:
        try:
            paths.append(hf_hub_download(repository, name, revision=revision))
        except Exception as error:  # the hub's errors and its HTTP client's share no other base
            reason = " ".join(str(error).split())
            raise OSError(
                f"{repository} is no folder, and {name} could not be downloaded from it: {reason}"
            ) from error
    return paths[0]


def _open(path: Location, filename: str | None, revision: str | None) -> GgufFile:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a path, got {type(path).__name__}")
    if not isinstance(filename, str | None):
        raise TypeError(f"filename must be a str or None, got {type(filename).__name__}")
    if importlib.util.find_spec("gguf") is None:
        raise ImportError("reading a GGUF file needs the gguf package: pip install gguf")
    from torchqkern._gguf.file import GgufFile, shard_names

    local = Path(path).expanduser()
    if filename is not None and not local.exists():
        return GgufFile(_download(os.fspath(path), shard_names(filename), revision))
    if revision is not None:
        raise ValueError("revision is for a hub repository, given as path with a filename")
    local = local if filename is None else local / filename
    if local.is_dir():
        raise IsADirectoryError(f"{local} is a folder; name the GGUF file in it")
    if not local.exists() and len(shard_names(local.name)) == 1:
        advice = "; for a hub repository, give a filename too" if filename is None else ""
        raise FileNotFoundError(f"{local} does not exist{advice}")
    return GgufFile(local)


def layer_count(path: Location, filename: str | None) -> int:
    with _open(path, filename, None) as file:
        return file.get(f"{file.get('general.architecture', str)}.block_count", int)


def load_gguf(
    path: Location,
    dtype: torch.dtype = torch.bfloat16,
    *,
    device: torch.device | str | int = "cpu",
    optimize: bool = True,
    cpu_moe: bool = False,
    filename: str | None = None,
    revision: str | None = None,
    attn_implementation: str = "torchqkern",
    shard_over: ProcessGroup | Literal[False] = False,
) -> PreTrainedModel:
    """A transformers model, on `device`, whose weights stay as the file has quantized them.

    `path` is a GGUF file or any shard of one; with `filename`, it is a folder or a hub repository.
    `dtype` is that of the activations, and of all that the file holds in floating point.
    With `optimize` and our attention, it has been through `optimize_`. With `cpu_moe`, its experts
    stay on the CPU. With `shard_over`, a process group, each layer is sharded as it is read.
    """
    check_dtype(dtype, "dtype")
    check_device(torch.device(device))
    if shard_over is None:
        raise ValueError(
            "shard_over is None, which torch.distributed.group.WORLD is until init_process_group() "
            "has been called: call that first, or give False to load the whole model"
        )
    group = None if shard_over is False else checked_group(shard_over, "shard_over")
    if dtype == torch.float16:
        warnings.warn(
            "many models overflow float16, Gemma among them; bfloat16 is as fast", stacklevel=2
        )
    with _open(path, filename, revision) as file:
        from torchqkern.hf.gguf.model import Placement, load_model

        placement = Placement(dtype, torch.device(device), bool(cpu_moe))
        model = load_model(file, placement, attn_implementation, group)
    if optimize and attn_implementation == NAME:
        optimize_(model)
    InitBatching.install(model)
    return model


def open_gguf(path: Location, filename: str | None, dtype: torch.dtype) -> PreTrainedModel:
    """If the file is all floats, its layers are read on demand, and the model keeps it open."""
    file = _open(path, filename, None)
    from torchqkern._gguf.file import is_float
    from torchqkern.hf.gguf.model import Placement, load_model

    on_demand = all(is_float(info.type) for info in file.tensors.values())
    return load_model(file, Placement(dtype, torch.device("cpu"), False), NAME, None, on_demand)


def load_gguf_tokenizer(
    path: Location, *, filename: str | None = None, revision: str | None = None
) -> PreTrainedTokenizerFast:
    """The tokenizer and chat template of a GGUF file; the arguments are `load_gguf`'s."""
    with _open(path, filename, revision) as file:
        from torchqkern.hf.gguf.tokenizer import load_tokenizer

        return load_tokenizer(file)
