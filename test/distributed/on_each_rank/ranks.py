"""What the tests of this folder share. Each rank holds the whole too, and compares with that."""

from datetime import timedelta

import torch.distributed as dist

dist.init_process_group("gloo", timeout=timedelta(minutes=10))
RANK = dist.get_rank()


def from_each_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def bytes_of(model, part):
    return sum(p.nbytes for name, p in model.named_parameters() if part in name)
