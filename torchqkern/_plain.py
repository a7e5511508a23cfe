"""State dicts as plain tensors, for files that hold nothing else, such as safetensors."""

import json
from collections.abc import Mapping

import torch
from torch import Tensor

from torchqkern._tensor import QuantTensor, _rebuild

_HEADER, _DATA, _SCALES = ".quant_header", ".quant_data", ".quant_scales"


def to_plain(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`state_dict`, with each QuantTensor as three plain tensors in the canonical layout.

    They are `<key>.quant_header` (JSON in uint8), `<key>.quant_data` and `<key>.quant_scales`.
    """
    plain = {}
    for key, value in state_dict.items():
        if isinstance(value, QuantTensor):
            header = bytearray(json.dumps(value._header()).encode())
            plain[key + _HEADER] = torch.frombuffer(header, dtype=torch.uint8).clone()
            plain[key + _DATA] = value._canonical()
            plain[key + _SCALES] = value._scales.clone()
        else:
            plain[key] = value
    return plain


def from_plain(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `to_plain`: a state dict for `load_state_dict`."""
    state_dict = {}
    for key, value in tensors.items():
        if not key.endswith((_HEADER, _DATA, _SCALES)):
            state_dict[key] = value
        elif (name := key.rpartition(".")[0]) not in state_dict:
            for part in (_HEADER, _DATA, _SCALES):
                if name + part not in tensors:
                    raise ValueError(f"tensors has {key!r} but lacks {name + part!r}")
            header = json.loads(bytes(tensors[name + _HEADER].tolist()))
            state_dict[name] = _rebuild(header, tensors[name + _DATA], tensors[name + _SCALES])
    return state_dict
