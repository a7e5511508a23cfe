"""How a QuantTensor is saved: a header, the canonical bytes and the scales.

Saved files name this module and its two `_open` functions.
"""

import copyreg
import json
import weakref
import zlib
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from torchqkern._formats import lookup
from torchqkern._weights.tensor import QuantTensor, from_canonical

# Of weights and of saved models. Raise it when the stored form changes, and keep reading the old.
VERSION = 2

_HEADER, _DATA, _SCALES = ".quant_header", ".quant_data", ".quant_scales"
SUFFIXES = (_HEADER, _DATA, _SCALES)


def check_version(version: object, what: str) -> None:
    if version not in range(1, VERSION + 1):
        raise ValueError(
            f"this {what} is stored in version {version} of torchqkern's layout, and this release "
            f"reads versions 1 to {VERSION}; upgrade torchqkern"
        )


def _has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and type(tensor) is Tensor


def checksum(*parts: Tensor, start: int = 0) -> int | None:
    """The CRC-32 of their bytes, continued from `start`; None if they hold no values."""
    if not _has_values(parts[0]):
        return None
    for part in filter(Tensor.numel, parts):
        start = zlib.crc32(part.cpu().contiguous().flatten().view(torch.uint8).numpy().data, start)
    return start


def _sum_of_words(*parts: Tensor) -> int:
    """Version 1's checksum: the sum, modulo 2^32, of their 32-bit words and odd bytes."""
    total = 0
    for part in parts:
        octets = part.flatten().view(torch.uint8)
        if octets.storage_offset() % 4:
            octets = octets.clone()
        words, tail = octets.tensor_split([len(octets) // 4 * 4])
        total += int(words.view(torch.int32).sum(dtype=torch.int32)) + int(tail.sum())
    return total % 2**32


def _checksum_for(header: dict[str, Any], data: Tensor, scales: Tensor) -> int | None:
    if header["version"] == 1 and _has_values(data):
        return _sum_of_words(data, scales)
    meaning = {key: value for key, value in header.items() if key != "checksum"}
    text = json.dumps(meaning | {"shape": list(data.shape)}, sort_keys=True)
    return checksum(data, scales, start=zlib.crc32(text.encode()))


def _parts(weight: QuantTensor, **extra: Any) -> tuple[dict[str, Any], Tensor, Tensor]:
    data, scales = weight._canonical(), weight._scales.clone()
    header = {
        "version": VERSION,
        "format": weight.format,
        "in_features": weight.shape[-1],
        "dtype": str(weight.dtype).removeprefix("torch."),
        **extra,
    }
    return header | {"checksum": _checksum_for(header, data, scales)}, data, scales


def _open_weight(header: dict[str, Any], data: Tensor, scales: Tensor) -> QuantTensor:
    check_version(header.get("version"), "weight")
    spec, dtype = lookup(header["format"]), getattr(torch, header["dtype"], header["dtype"])
    weight = from_canonical(data, scales, spec, header["in_features"], dtype, data.device)
    expected = (*data.shape[:-2], spec.scale_count(data.shape[-2]))
    if scales.dtype != torch.float32 or scales.shape != expected:
        raise ValueError(
            f"the stored scales must be float32 of shape {expected}, got {scales.dtype} of shape "
            f"{tuple(scales.shape)}"
        )
    # torch's old file format fills tensors only after this function has run.
    if _checksum_for(header, data, scales) not in (None, header["checksum"]):
        raise ValueError(
            "a stored weight does not match its checksum: the file is damaged, or was saved with "
            "_use_new_zipfile_serialization=False, which cannot hold a QuantTensor"
        )
    weight._settings = header.get("settings", {})
    return weight


class _Shared:
    """Stands in a pickle for all the aliases of a weight, so that tied weights are stored once."""

    def __init__(self, weight: QuantTensor) -> None:
        self.weight = weight

    def detach(self) -> Tensor:
        """copy.copy hands this object to `_open_alias` without pickling it."""
        return self.weight.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_weight, _parts(self.weight)


def _open_alias(
    weight: QuantTensor | _Shared, is_parameter: bool, settings: dict[str, Any] | None = None
) -> Tensor:
    alias: Any = weight.detach()
    alias._settings = settings or {}
    return torch.nn.Parameter(alias, requires_grad=False) if is_parameter else alias


# By the identity of the packed bytes. An entry lasts as long as the pickler that holds it.
_being_saved: weakref.WeakValueDictionary[int, _Shared] = weakref.WeakValueDictionary()


def _alias_options(weight: QuantTensor) -> tuple[bool, dict[str, Any]]:
    return isinstance(weight, torch.nn.Parameter), dict(weight._settings)


def _reduce(weight: QuantTensor) -> tuple[Any, ...]:
    shared = _being_saved.get(id(weight._packed))
    if shared is None:
        shared = _being_saved[id(weight._packed)] = _Shared(weight.detach())  # type: ignore[arg-type]
    return _open_alias, (shared, *_alias_options(weight))


def _open_shared(parts: tuple[Any, ...], *options: Any) -> Tensor:
    return _open_alias(QuantTensor(*parts), *options)


def _share(weight: QuantTensor) -> tuple[Any, ...]:
    """For another process, which shares the weight's memory as it does a plain tensor's.

    A canonical copy would be freed, and its shared memory closed, before that process starts.
    """
    parts = weight._packed, weight._scales, weight._description, weight.dtype
    return _open_shared, (parts, *_alias_options(weight))


copyreg.pickle(QuantTensor, _reduce)
ForkingPickler.register(QuantTensor, _share)
torch.serialization.add_safe_globals([_open_weight, _open_alias])


def to_plain(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`state_dict` in plain tensors, for files that hold nothing else, such as safetensors.

    A QuantTensor becomes `<key>.quant_header` (JSON in uint8), `<key>.quant_data` and
    `<key>.quant_scales`.
    """
    plain = {}
    for key, value in state_dict.items():
        if isinstance(value, QuantTensor):
            extra = {"settings": dict(value._settings)} if value._settings else {}
            header, plain[key + _DATA], plain[key + _SCALES] = _parts(value, **extra)
            text = bytearray(json.dumps(header).encode())
            plain[key + _HEADER] = torch.frombuffer(text, dtype=torch.uint8).clone()
        else:
            plain[key] = value
    return plain


def _read_header(text: Tensor, name: str) -> dict[str, Any]:
    try:
        header = dict(json.loads(bytes(text.tolist())))
    except (TypeError, ValueError):
        header = {}
    fields = {"version", "format", "in_features", "dtype", "checksum"}
    if "version" in header:
        check_version(header["version"], "weight")
    if not fields <= set(header):
        raise ValueError(f"{name + _HEADER!r} is not a header that torchqkern wrote: it is damaged")
    return header


def from_plain(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `to_plain`: a state dict for `load_state_dict`."""
    state_dict = {}
    for key, value in tensors.items():
        if not key.endswith(SUFFIXES):
            state_dict[key] = value
        elif (name := key.rpartition(".")[0]) not in state_dict:
            for part in SUFFIXES:
                if name + part not in tensors:
                    raise ValueError(f"tensors has {key!r} but lacks {name + part!r}")
            header = _read_header(tensors[name + _HEADER], name)
            state_dict[name] = _open_weight(header, tensors[name + _DATA], tensors[name + _SCALES])
    return state_dict
