"""Tensor and expert parallelism for quantized weights, on torch.distributed."""

from torchqkern.distributed._layers import ColumnParallelLinear, ParallelExperts, RowParallelLinear
from torchqkern.distributed._model import shard_
from torchqkern.distributed._split import shard

__all__ = ["ColumnParallelLinear", "ParallelExperts", "RowParallelLinear", "shard", "shard_"]
