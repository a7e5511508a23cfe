"""torch's own data parallelism, with an adapter on a quantized model."""

import copy

import peft
import pytest
import torch
from ranks import RANK
from support import assert_same, relative_error
from tiny_models import logits, tiny_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchqkern as tq

pytestmark = pytest.mark.filterwarnings("error:.*no quantized kernel")
IDS = torch.arange(3, 19).view(2, 8)
cases = pytest.mark.parametrize(("architecture", "format"), [("llama", "fp6"), ("mixtral", "q8_0")])


def adapted(architecture, format, seed=0):
    torch.manual_seed(seed)
    model = tiny_model(architecture, vocab_size=261)  # which two ranks do not share evenly
    tq.quantize_(model, format, head=format)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def gradients(model, ids):
    model(ids, labels=ids).loss.backward()
    grads = (p.grad for p in model.parameters() if p.requires_grad)
    return torch.cat([getattr(g, "full_tensor", g.clone)().flatten() for g in grads])


@cases
def test_ddp_broadcasts_the_weights_and_averages_the_gradients(architecture, format):
    alone, model = adapted(architecture, format), adapted(architecture, format, seed=RANK)
    parallel = DistributedDataParallel(model)
    assert_same(logits(model), logits(alone))
    assert relative_error(gradients(parallel, IDS[RANK, None]), gradients(alone, IDS)) < 1e-3


@cases
def test_fully_shard_holds_a_share_of_the_codes(architecture, format):
    model = copy.deepcopy(alone := adapted(architecture, format))
    mesh = init_device_mesh("cpu", (2,))
    for part in [*model.get_base_model().model.layers, model]:
        fully_shard(part, mesh=mesh)
    whole, share = alone.lm_head.weight, model.lm_head.weight.to_local()
    assert_same(share.dequantize()[: 131 - RANK], whole.dequantize().chunk(2)[RANK])
    assert share.nbytes < 0.6 * whole.nbytes
    for _ in range(2):
        assert relative_error(gradients(model, IDS[RANK, None]), gradients(alone, IDS)) < 1e-3
