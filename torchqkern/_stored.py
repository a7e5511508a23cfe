"""How a QuantTensor is saved: a header, the canonical bytes and the scales.

Saved files name this module and its two `_open` functions, so they can never move.
"""

import json
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchqkern._formats import lookup
from torchqkern._weights.tensor import QuantTensor, from_canonical

# Raise it when the stored form changes, and keep reading the old ones.
VERSION = 1

_HEADER, _DATA, _SCALES = ".quant_header", ".quant_data", ".quant_scales"
SUFFIXES = (_HEADER, _DATA, _SCALES)


def checksum(*parts: Tensor) -> int | None:
    """The sum, modulo 2^32, of their 32-bit words and odd bytes; None if they hold no values."""
    if parts[0].is_meta or type(parts[0]) is not Tensor:
        return None
    total = 0
    for part in parts:
        octets = part.flatten().view(torch.uint8)
        if octets.storage_offset() % 4:
            octets = octets.clone()
        words, tail = octets.tensor_split([len(octets) // 4 * 4])
        total += int(words.view(torch.int32).sum(dtype=torch.int32)) + int(tail.sum())
    return total % 2**32


def _parts(weight: QuantTensor) -> tuple[dict[str, Any], Tensor, Tensor]:
    data, scales = weight._canonical(), weight._scales.clone()
    header = {
        "version": VERSION,
        "format": weight.format,
        "in_features": weight.shape[-1],
        "dtype": str(weight.dtype).removeprefix("torch."),
        "checksum": checksum(data, scales),
    }
    return header, data, scales


def _open_weight(header: dict[str, Any], data: Tensor, scales: Tensor) -> QuantTensor:
    if header.get("version") != VERSION:
        raise ValueError(
            f"this weight is stored in version {header.get('version')} of torchqkern's layout, and "
            f"this release reads version {VERSION}; upgrade torchqkern"
        )
    spec, dtype = lookup(header["format"]), getattr(torch, header["dtype"], header["dtype"])
    weight = from_canonical(data, scales, spec, header["in_features"], dtype, data.device)
    expected = (*data.shape[:-2], spec.scale_count(data.shape[-2]))
    if scales.dtype != torch.float32 or scales.shape != expected:
        raise ValueError(
            f"the stored scales must be float32 of shape {expected}, got {scales.dtype} of shape "
            f"{tuple(scales.shape)}"
        )
    # torch's old file format fills tensors only after this function has run.
    if checksum(data, scales) not in (None, header["checksum"]):
        raise ValueError(
            "a stored weight does not match its checksum: the file is damaged, or was saved with "
            "_use_new_zipfile_serialization=False, which cannot hold a QuantTensor"
        )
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


def _open_alias(weight: QuantTensor | _Shared, is_parameter: bool) -> Tensor:
    alias = weight.detach()
    return torch.nn.Parameter(alias, requires_grad=False) if is_parameter else alias


# By the identity of the packed bytes. An entry lasts as long as the pickler that holds it.
_being_saved: weakref.WeakValueDictionary[int, _Shared] = weakref.WeakValueDictionary()


def reduce(weight: QuantTensor) -> tuple[Any, ...]:
    shared = _being_saved.get(id(weight._packed))
    if shared is None:
        shared = _being_saved[id(weight._packed)] = _Shared(weight.detach())  # type: ignore[arg-type]
    return _open_alias, (shared, isinstance(weight, torch.nn.Parameter))


torch.serialization.add_safe_globals([_open_weight, _open_alias])


def to_plain(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`state_dict` in plain tensors, for files that hold nothing else, such as safetensors.

    A QuantTensor becomes `<key>.quant_header` (JSON in uint8), `<key>.quant_data` and
    `<key>.quant_scales`.
    """
    plain = {}
    for key, value in state_dict.items():
        if isinstance(value, QuantTensor):
            header, plain[key + _DATA], plain[key + _SCALES] = _parts(value)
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
    fields = {"format", "in_features", "dtype", "checksum"}
    if "version" not in header or (header["version"] == VERSION and not fields <= set(header)):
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
