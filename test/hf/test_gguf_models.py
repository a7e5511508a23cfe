"""load_gguf, against the models that its files were written from."""

import warnings

import huggingface_hub
import pytest
import torch
from gguf_files import (
    MODELS,
    load_exactly,
    metadata_of,
    small_model,
    tensors_of,
    write,
    write_model,
)
from support import assert_same

import torchqkern as tq
from torchqkern._formats import GGML
from torchqkern.cli._check import relative_error
from torchqkern.hf import load_gguf

IDS = torch.arange(3, 33)[None]
BFLOAT16_BOUND = 0.05


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@torch.no_grad()
def assert_same_logits(loaded, source, bound=1e-4):
    assert relative_error(loaded(IDS).logits, source(IDS).logits) < bound


@torch.no_grad()
def typical_error(loaded, source):
    """The median over the tokens, since rounding may send a few to another expert."""
    ours, theirs = loaded(IDS).logits.float(), source(IDS).logits
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median()


def formats(model):
    return {name: getattr(p, "format", None) for name, p in model.named_parameters()}


@pytest.mark.parametrize("model_type", MODELS)
def test_each_architecture_stays_quantized_and_gives_its_logits(model_type, path):
    source = small_model(model_type)
    loaded = load_exactly(write_model(path, source, "q4_0"))
    assert isinstance(loaded, type(source)) and not loaded.training
    assert_same_logits(loaded, source)
    for name, p in loaded.named_parameters():
        is_router = name.endswith(("gate.weight", "router.weight"))
        assert isinstance(p, tq.QuantTensor) == (p.dim() > 1 and not is_router), name


@pytest.mark.parametrize("model_type", MODELS)
def test_the_default_is_bfloat16_throughout(model_type, path):
    source = small_model(model_type)
    loaded = load_gguf(write_model(path, source))
    assert {p.dtype for p in loaded.parameters()} == {torch.bfloat16}
    assert not any(buffer.is_meta for buffer in loaded.buffers())
    assert typical_error(loaded, source) < BFLOAT16_BOUND
    assert loaded.generate(IDS, min_new_tokens=3, max_new_tokens=3).shape == (1, 33)


@pytest.mark.parametrize("model_type", MODELS)
def test_a_wrong_rope_base_breaks_the_bound_of_bfloat16(model_type, path):
    source = small_model(model_type)
    metadata, architecture = metadata_of(source), MODELS[model_type][0]
    key = f"{architecture}.rope.freq_base"
    metadata[key] = {1e4: 1e6, 1e6: 1e4}[metadata[key]]  # the other of the two usual ones
    loaded = load_gguf(write_model(path, source, metadata=metadata))
    assert typical_error(loaded, source) > BFLOAT16_BOUND


@pytest.mark.parametrize("format", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("model_type", ["llama", "granitemoe"])
def test_float_files_load_as_plain_layers_without_a_warning(model_type, format, path):
    source = small_model(model_type)
    write_model(path, source, format)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loaded = load_exactly(path)
    assert set(formats(loaded).values()) == {None}
    assert_same_logits(loaded, source)


def test_every_format_in_one_file(path):
    source = small_model("mixtral", hidden_size=256, intermediate_size=256, num_hidden_layers=4)
    cycle = iter(GGML * 2)
    tensors = tensors_of(source, lambda name: next(cycle))
    loaded = load_exactly(write(path, metadata_of(source), tensors))
    assert set(formats(loaded).values()) == {None, *GGML}
    assert sum(parameter.nbytes for parameter in loaded.parameters()) < 1.1 * path.stat().st_size
    assert_same_logits(loaded, source)


def test_nvfp4s_scale_tensors_are_applied(path):
    """Each matrix has its own, and an input scale, which changes nothing."""
    source = small_model("mixtral", hidden_size=256, intermediate_size=64)
    tensors = tensors_of(source, lambda name: "nvfp4" if name.startswith("blk") else "q8_0")
    assert tensors["blk.1.ffn_up_exps.scale"][0].unique().numel() > 1
    tensors["blk.0.attn_q.input_scale"] = tensors["blk.0.attn_q.scale"]
    loaded = load_exactly(write(path, metadata_of(source), tensors))
    assert set(formats(loaded).values()) == {None, "q8_0", "nvfp4"}
    assert_same_logits(loaded, source)
    tensors["blk.0.attn_q.scale"] = tensors["blk.1.ffn_up_exps.scale"]
    with pytest.raises(
        ValueError, match=r"attn_q.scale has shape \(\d,\), and .* calls for \(1,\)"
    ):
        load_gguf(write(path, metadata_of(source), tensors))


def test_a_width_of_576_with_formats_mixed_as_in_q4_k_m(path):
    source = small_model(hidden_size=576, num_attention_heads=6, intermediate_size=256)
    loaded = load_exactly(write_model(path, source, lambda n: "q4_k" if "down" in n else "q5_0"))
    assert set(formats(loaded).values()) == {None, "q4_k", "q5_0"}
    assert_same_logits(loaded, source)


def test_tied_embeddings_are_one_copy(path):
    source = small_model(vocab_size=33, hidden_size=256, tie_word_embeddings=True)
    loaded = load_exactly(write_model(path, source))
    loaded.tie_weights()
    embedding, head = loaded.get_input_embeddings(), loaded.lm_head
    assert type(embedding) is tq.nn.QuantEmbedding and type(head) is tq.nn.QuantLinear
    assert head.weight is embedding.weight
    x = torch.randn(2, 256)
    torch.testing.assert_close(head(x), x @ source.get_input_embeddings().weight.T)


def test_interleaved_biases_follow_their_rows(path):
    source = small_model(attention_bias=True, mlp_bias=True)
    source.model.layers[1].self_attn.o_proj.bias.data.zero_()
    tensors = tensors_of(source)
    del tensors["blk.1.attn_output.bias"]
    assert_same_logits(load_exactly(write(path, metadata_of(source), tensors)), source)


_SHORT = {"original_max_position_embeddings": 16}
_LONGROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.5, **_SHORT}
_LONGROPE |= {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 3.0, 5.0, 9.0]}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SHORT}
_LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0}


@pytest.mark.parametrize(
    ("model_type", "rope"),
    [
        ("llama", _LINEAR),
        ("llama", {"factor": 8.0, **_LLAMA3}),
        ("qwen2", {"rope_type": "yarn", "factor": 32.0, **_SHORT}),
        ("phi3", _LONGROPE),
        ("gemma3_text", {"full_attention": _LINEAR}),
    ],
)
def test_rope_scaling(model_type, rope, path):
    source = small_model(
        model_type, rope_parameters=dict(rope), **_SHORT if rope is _LONGROPE else {}
    )
    loaded = load_exactly(write_model(path, source))
    assert_same_logits(loaded, source)
    with torch.no_grad():  # below the original context length too
        assert relative_error(loaded(IDS[:, :9]).logits, source(IDS[:, :9]).logits) < 1e-4


def test_gemma_2_27b_scales_logits_by_its_width(path):
    source = small_model("gemma2", num_hidden_layers=46, query_pre_attn_scalar=16)
    assert_same_logits(load_exactly(write_model(path, source)), source, 1e-3)


def _join(tensors, fused, parts, dim):
    for layer in ("blk.0", "blk.1"):
        pieces = [tensors.pop(f"{layer}.{part}.weight") for part in parts]
        data = torch.cat([data for data, _ in pieces], dim)
        tensors[f"{layer}.{fused}.weight"] = data, pieces[0][1]


def test_projections_fused_in_the_file_alone(path):
    source = small_model("mixtral")
    tensors = tensors_of(source)
    _join(tensors, "attn_qkv", ["attn_q", "attn_k", "attn_v"], 0)
    _join(tensors, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], 1)
    assert_same_logits(load_exactly(write(path, metadata_of(source), tensors)), source)


def test_projections_fused_in_the_model_alone(path):
    source = small_model("phi3")
    tensors = tensors_of(source)
    data, kind = tensors.pop("blk.0.attn_qkv.weight")
    for part, rows in zip("qkv", data.split([64, 32, 32]), strict=True):
        tensors[f"blk.0.attn_{part}.weight"] = rows, kind
    loaded = load_exactly(write(path, metadata_of(source), tensors))
    assert loaded.model.layers[0].self_attn.qkv_proj.weight.format == "q8_0"
    assert_same_logits(loaded, source)


def test_formats_without_a_kernel_give_one_warning_with_the_cost(path, monkeypatch):
    """As when the gguf package learns a new one."""
    monkeypatch.setattr("torchqkern._gguf.file.GGML", ("q8_0",))
    source = small_model("mixtral", hidden_size=256)
    ternary = ("blk.0.attn_q.weight", "blk.1.ffn_up_exps.weight")
    write_model(path, source, lambda name: "tq2_0" if name in ternary else "q8_0")
    with pytest.warns(UserWarning) as caught:
        loaded = load_exactly(path)
    (warning,) = caught
    assert "(2 in TQ2_0, 2 in Q8_0)" in str(warning.message)
    assert "1.4 MB in place of 0.3 MB" in str(warning.message)
    assert warning.filename == load_exactly.__code__.co_filename
    assert_same_logits(loaded, source)


def test_three_shards_give_the_unsplit_model(tmp_path, path):
    source = small_model()
    metadata, tensors = metadata_of(source), tensors_of(source)
    expected = load_gguf(write(path, metadata, tensors))(IDS).logits
    write(tmp_path / "split.gguf", metadata, tensors, split_max_tensors=8)
    for shard in (1, 3):
        assert_same(load_gguf(tmp_path / f"split-0000{shard}-of-00003.gguf")(IDS).logits, expected)


def test_a_hub_repository_gives_every_shard(tmp_path, monkeypatch):
    source = small_model()
    write_model(tmp_path / "m.gguf", source, split_max_tensors=16)
    asked = []

    def download(repository, name, revision):
        asked.append((repository, name, revision))
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    names = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]
    loaded = load_gguf("someone/model", filename=names[0], revision="v1")
    assert asked == [("someone/model", name, "v1") for name in names]
    assert_same(loaded(IDS).logits, load_gguf(tmp_path, filename=names[0])(IDS).logits)


def test_float16_is_allowed_with_a_warning(path):
    source = small_model()
    with pytest.warns(UserWarning, match="overflow float16"):
        loaded = load_gguf(write_model(path, source), torch.float16)
    assert_same_logits(loaded, source, 0.05)


def test_a_model_loaded_in_inference_mode_gives_gradients(path):
    write_model(path, small_model())
    with torch.inference_mode():
        loaded = load_gguf(path)
    loaded(IDS, labels=IDS).loss.backward()
    assert loaded.model.layers[0].input_layernorm.weight.grad.abs().sum() > 0
