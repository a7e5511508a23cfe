"""Large random weights that are quick to make, and whose products are quick to check."""

from typing import cast

import torch

import torchqkern as tq
from torchqkern import _formats, reference
from torchqkern._backends.samples import sample_canonical

_POOL_ROWS = 251


class RandomWeight:
    """A weight (..., N, K) whose rows are drawn at random from a small pool of Gaussian ones."""

    def __init__(self, shape: tuple[int, ...], format: str) -> None:
        self.format = format
        self.is_ggml = format in _formats.GGML
        self._pool = 0.02 * torch.randn(_POOL_ROWS, shape[-1])
        self._data, scales = sample_canonical(self._pool, format)
        if self.is_ggml:  # from_ggml and ggml's own products take nvfp4's rows as they are
            scales = torch.ones_like(scales)
        self._values = reference.dequantize(self._data, scales, format, shape[-1], torch.float32)
        self._rows = torch.randint(_POOL_ROWS, shape[:-1])

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.embedding(self._values.to(dtype), self._rows)

    def ggml_bytes(self) -> torch.Tensor:
        return torch.embedding(self._data, self._rows)

    def quantized(self, dtype: torch.dtype) -> tq.QuantTensor:
        if self.is_ggml:
            return tq.QuantTensor.from_ggml(self.ggml_bytes(), self.format, dtype=dtype)
        dense = torch.embedding(self._pool, self._rows)
        return cast(tq.QuantTensor, tq.quantize(dense, self.format).to(dtype))

    def product(self, x: torch.Tensor, expert_ids: torch.Tensor | None = None) -> torch.Tensor:
        """x @ weight.T in FP32. With ids (tokens, top_k), x is (tokens, 1 or top_k, K)."""
        by_pool_row = x.float() @ self._values.T
        if expert_ids is None:
            return by_pool_row.index_select(-1, self._rows)
        return by_pool_row.expand(*expert_ids.shape, -1).gather(-1, self._rows[expert_ids])
