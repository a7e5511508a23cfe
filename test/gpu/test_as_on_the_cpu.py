"""Tests of the CPU's ops, whole models too, with every call sent to the CUDA bindings and kernels.

Those left out ask for the CPU's own bits, or are too large for the emulator.
"""

import pytest
import test_attention_op
import test_attention_op_paged
import test_attention_op_rows
import test_embedding
import test_linear
import test_moe
import torch
from support import assert_near
from tiny_models import tiny_model

import torchqkern as tq
from torchqkern.hf import QuantCache

pytestmark = pytest.mark.usefixtures("redirected")

BORROWED = {
    test_linear: """empty_sizes a_nan_or_infinity_stays_in_its_row ragged_sizes_and_short_rows
        nothing_is_read_past_the_end_of_a_tensor strided_input_gives_the_contiguous_result
        block_sums_are_not_kept_in_fp16 tiny_rows_do_not_divide_by_zero
        extreme_codes_do_not_saturate a_packed_weight_that_does_not_match_is_an_error""",
    test_embedding: "rows_are_those_of_the_dequantized_weight",
    test_moe: """activations_with_biases_and_three_formats strided_input_gives_the_contiguous_result
        a_nan_stays_in_its_token an_absent_expert_adds_neither_its_bias_nor_its_weight
        mismatched_tensors_passed_straight_to_the_op routing_corners no_tokens_and_no_choices""",
    test_attention_op: """every_pairing_of_formats head_sizes_read_nothing_past_the_end
        views_give_the_contiguous_result empty_inputs rows_with_nothing_to_see
        a_mask_of_the_smallest_number_hides_nothing hidden_keys_and_values_have_no_effect
        causal_alignment the_cap_comes_before_the_mask large_logits tiny_rows_stay_finite""",
    test_attention_op_paged: "no_sequences",
    test_attention_op_rows: """read_is_exact a_block_that_does_not_fit_reads_as_nan
        a_number_that_overflows_reads_as_nan every_size_comes_back_near_or_as_nan hadamard""",
}
for module, names in BORROWED.items():
    for name in names.split():
        globals()[f"{module.__name__}_{name}"] = getattr(module, f"test_{name}")


@pytest.fixture
def isa():
    """This and the next two stand in for the fixtures that choose a back end."""


@pytest.fixture
def device():
    return torch.device("cpu")


@pytest.fixture
def backend(device):
    return device


@pytest.mark.parametrize("architecture", ["gemma2", "mixtral", "gpt_oss"])
@torch.no_grad()
def test_a_model_decodes_as_its_float_self(architecture):
    model = tiny_model(architecture)
    model.set_attn_implementation("eager")
    tokens = torch.arange(16).view(2, 8)
    expected = model(tokens).logits
    model.set_attn_implementation("torchqkern")
    tq.quantize_(model, "q8_0")
    cache = QuantCache(model.config, rotate=True)
    parts = [model(part, cache=cache).logits for part in tokens.split(7, 1)]
    assert_near(torch.cat(parts, 1), expected, "int8", slack=6)
