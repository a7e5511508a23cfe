"""The shape of a packed weight on each kind of device. Its content is the kernels' business."""

import torch

from torchqkern._backends import cuda
from torchqkern._formats import KV_BLOCK, KV_BLOCK_BYTES, KV_DTYPES, Format

# Every layout holds a weight as self-contained panels of this many rows, along its first axis.
PANEL_ROWS = 16
TILE_WEIGHTS = 1 << 21  # that code in plain torch dequantizes at once
_CPU_FPX_COLUMNS = 32
_CUDA_TILE_COLUMNS, _CUDA_CHUNK = 64, 16

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def panel_count(out_features: int) -> int:
    return _ceil_div(out_features, PANEL_ROWS)


def _cpu_panel_bytes(format: Format, in_features: int) -> int:
    if format.is_fpx:
        in_features = _ceil_div(in_features, _CPU_FPX_COLUMNS) * _CPU_FPX_COLUMNS
    return PANEL_ROWS * format.row_bytes(in_features)


def packed_shape(
    format: Format, out_features: int, in_features: int, device: torch.device
) -> tuple[int, ...]:
    """The shape of one packed matrix. MPS and the meta device take the CPU's."""
    format.check_backend(device.type)
    if device.type == "cuda":
        tile_bytes = PANEL_ROWS * _CUDA_TILE_COLUMNS * format.block_bits // (8 * format.block)
        tile_bytes += format.cuda_tile_padding
        tiles = _ceil_div(in_features, _CUDA_TILE_COLUMNS)
        panel_bytes = tiles * tile_bytes + (0 if format.is_fpx else PANEL_ROWS)
        return panel_count(out_features), panel_bytes // _CUDA_CHUNK, _CUDA_CHUNK
    return panel_count(out_features), _cpu_panel_bytes(format, in_features)


def head_dim(stored: torch.Tensor, format: str) -> int:
    """The numbers in each of these rows of a KV format."""
    width = stored.shape[-1]
    return width if format in KV_DTYPES else width // KV_BLOCK_BYTES[format] * KV_BLOCK


def check_device(device: torch.device) -> None:
    """Raises unless there are kernels for weights on `device`."""
    if device.type in ("cpu", "mps", "meta"):
        return
    if device.type != "cuda":
        raise ValueError(f"a quantized weight must be on cpu, cuda, mps or meta, got {device}")
    cuda.hooks()  # raises, with the reason, if the kernels are not loaded
