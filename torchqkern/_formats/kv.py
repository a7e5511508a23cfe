"""The formats of a KV cache: three kinds of floats, and the weight formats that say `kv`."""

import torch

from .table import FORMATS, KV_BLOCK, KV_BLOCKS

KV_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# As in GGML's `enum ggml_type`.
KV_NUMBERS = {"f32": 0, "f16": 1, "bf16": 30} | {name: FORMATS[name].number for name in KV_BLOCKS}
KV = tuple(KV_NUMBERS)
KV_BLOCK_BYTES = {name: FORMATS[name].row_bytes(KV_BLOCK) for name in KV_BLOCKS}


def kv_name(format: str | int, argument: str) -> str:
    """The canonical name of a KV format, given its name in any case or its GGML type number."""
    if isinstance(format, str) and format.lower() in KV_NUMBERS:
        return format.lower()
    is_number = isinstance(format, int) and not isinstance(format, bool)
    for name, number in KV_NUMBERS.items():
        if is_number and format == number:
            return name
    choices = ", ".join(f"{name} ({number})" for name, number in KV_NUMBERS.items())
    hint = ""
    if is_number and format in (4, 5, 16, 32):
        meant = {4: "q4_0", 5: "q5_0", 16: "f16", 32: "f32"}[int(format)]
        hint = f", which is no count of bits: for {format} bits, write {meant!r}"
    raise (ValueError if is_number or isinstance(format, str) else TypeError)(
        f"{argument} must be one of these names or GGML type numbers: {choices}; "
        f"got {format!r}{hint}"
    )
