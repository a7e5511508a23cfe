"""imatrix, and quantize with mixes, importance and GGUF files."""

import gguf
import pytest
import torch
from gguf_files import small_model
from safetensors.torch import load_file, save_file
from tiny_models import contents, formats, logits
from transformers import AutoModelForCausalLM

import torchqkern as tq
from torchqkern._recipes import inputs
from torchqkern.hf import load_gguf, save_gguf
from torchqkern.nn._convert import Conversion


def float_model(kind, model, tokenizer, path):
    if kind == "gguf":
        save_gguf(model, path := path.with_suffix(".gguf"), tokenizer=tokenizer)
    else:
        model.save_pretrained(path, max_shard_size="100KB")
        tokenizer.save_pretrained(path)
    return path


@pytest.mark.parametrize(
    ("model_type", "kind", "output"),
    [
        ("mixtral", "folder", "out"),
        ("granitemoe", "folder", "out.gguf"),
        ("llama", "gguf", "out"),
        ("mixtral", "gguf", "out.gguf"),
    ],
)
def test_the_result_is_that_of_quantize_(model_type, kind, output, run, files, tmp_path):
    model, imatrix, output = small_model(model_type), tmp_path / "i.gguf", tmp_path / output
    source = float_model(kind, model, files.tokenizer, tmp_path / "float")
    out = run(
        "imatrix -c 32 --chunks 3 --keep-text -m", source, "-f", files.text, "-o", imatrix
    ).out
    assert f"on 96 tokens\nsaved in {imatrix}" in out
    importance = tq.Importance.load(imatrix)
    expected = tq.Importance.measure(model, importance.batches)
    torch.testing.assert_close(dict(importance.entries), dict(expected.entries), rtol=1e-3, atol=0)

    out = run("quantize", source, output, "Q5_K_M --imatrix", imatrix).out
    floats, report = logits(model), tq.quantize_(model, "q5_k_m", importance=importance)
    assert out == f"{report}\nsaved in {output}\n"
    if output.suffix:
        loaded = load_gguf(output, torch.float32)
        file_type = gguf.GGUFReader(output).get_field("general.file_type").contents()
        assert file_type == gguf.LlamaFileType.MOSTLY_Q5_K_M
    else:
        loaded = AutoModelForCausalLM.from_pretrained(output)
    assert (logits(loaded) - logits(model)).norm() < 0.7 * (floats - logits(model)).norm()
    run("generate -p hello -n 2 -m", output)


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_one_layers_floats_and_statistics_are_held(kind, run, files, tmp_path, monkeypatch):
    source = float_model(kind, small_model(num_hidden_layers=4), files.tokenizer, tmp_path / "a")
    run("imatrix -c 32 --keep-text -m", source, "-f", files.text, "-o", tmp_path / "i.gguf")
    encode, observe, observers, held = Conversion.encode, inputs.Inputs.__call__, set(), []

    def watching(conversion, *arguments):
        measured = {module for observer in observers for module in observer.linears}
        layers = {
            name.split(".")[2]
            for name, module in conversion.modules.items()
            if name.endswith("_proj") and (module in measured or not module.weight.is_meta)
        }
        held.append(sorted(layers))
        encode(conversion, *arguments)

    monkeypatch.setattr(Conversion, "encode", watching)
    monkeypatch.setattr(inputs.Inputs, "__call__", lambda x, *a: observers.add(x) or observe(x, *a))
    run("quantize", source, tmp_path / "q.gguf", "q4_k_m --imatrix", tmp_path / "i.gguf")
    assert held == [[layer] for layer in "0123" for _ in range(7)] + [[], []]


def test_options_apply_to_a_gguf_file(run, files, tmp_path):
    options = "q4_k_m --output-tensor-type q4_1 --exclude layers.0,embed_tokens"
    run("quantize", files.folder, tmp_path / "a.gguf", options)
    found = formats(load_gguf(tmp_path / "a.gguf"))
    assert found["lm_head.weight"] == "q4_1" and found["model.embed_tokens.weight"] is None
    assert [found[f"model.layers.{n}.mlp.up_proj.weight"] for n in (0, 1)] == [None, "q5_0"]
    run("imatrix -c 32 -m", tmp_path / "a.gguf", "-f", files.text, "-o", tmp_path / "i.gguf")
    assert not tq.Importance.load(tmp_path / "i.gguf").batches
    result = run(
        "quantize", files.folder, tmp_path / "b.gguf", "q4_0 --imatrix", tmp_path / "i.gguf"
    )
    assert "no error feedback; see imatrix --keep-text" in result.err
    generate = "generate -p hello -n 4 --temp 0 --dtype f32 --format q4_k_m -m"
    run("quantize", files.folder, tmp_path / "mix", "q4_k_m")
    assert (
        run(generate, files.folder).out
        == run(generate.replace("q4_k_m", "none"), tmp_path / "mix").out
    )


@pytest.mark.parametrize(("shape", "message"), [(None, "lacks some"), ((8, 8), "its config says")])
def test_a_damaged_checkpoint_is_refused(shape, message, run, files, tmp_path):
    files.model.save_pretrained(source := tmp_path / "float")
    files.tokenizer.save_pretrained(source)
    tensors = load_file(source / "model.safetensors")
    del tensors[key := "model.layers.1.mlp.up_proj.weight"]
    save_file(tensors | ({key: torch.ones(shape)} if shape else {}), source / "model.safetensors")
    run.refuses(message, "quantize", source, tmp_path / "a.gguf", "q8_0")
    assert not (tmp_path / "a.gguf").exists()


def test_bad_arguments(run, files, tmp_path, monkeypatch):
    relu = float_model("folder", small_model(hidden_act="relu"), files.tokenizer, tmp_path / "relu")
    (work := tmp_path / "work").mkdir()
    (mine := work / "mine.gguf").write_text("mine")
    new, quantize = work / "new.gguf", ["quantize", files.folder]
    monkeypatch.setattr(Conversion, "encode", None)  # each is refused before the work
    run.refuses("exists; remove it", quantize, mine, "q8_0")
    run.refuses("exists; remove it", "imatrix -m", files.folder, "-f", files.text, "-o", mine)
    run.refuses("one chunk needs 512", "imatrix -m", files.folder, "-f", files.text, "-o", new)
    run.refuses("GGUF has no FPx format", quantize, new, "fp6")
    run.refuses("The mixes are", quantize, new, "q4_k_xl")
    run.refuses("is a mix of formats", quantize, new, "q4_0 --output-tensor-type q4_k_m")
    run.refuses("not 'imatrix'", quantize, new, "q4_0 --imatrix", files.gguf)
    run.refuses("is no folder", quantize, work / "absent" / "a.gguf", "q4_0")
    run.refuses("quantized already", "quantize", files.gguf, new, "q4_0")
    run.refuses("hidden_act is 'relu'", "quantize", relu, new, "q4_0")
    assert contents(work) == {"mine.gguf": b"mine"}
