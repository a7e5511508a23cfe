"""quantize."""

import shutil

import pytest
import torch
from support import assert_same
from tiny_models import byte_tokenizer, contents, formats, logits, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import torchqkern as tq


def test_the_folder_holds_what_quantize_gives(run, files, tmp_path):
    expected = AutoModelForCausalLM.from_pretrained(files.folder)
    report = tq.quantize_(expected, "q4_k")
    output = tmp_path / "new" / "q4"
    _, out, err = run("quantize", files.folder, output, "Q4_K")
    assert out == f"{report}\nsaved in {output}\n"
    assert err == "torchqkern: warning: 82% of the weights are in q5_0, and 0% in q4_k\n"
    assert_same(logits(AutoModelForCausalLM.from_pretrained(output)), logits(expected))
    assert AutoTokenizer.from_pretrained(output).chat_template == files.tokenizer.chat_template
    generate = "generate -p hello -n 8 --temp 0 --dtype f32 -m"
    assert run(generate, output).out == run(generate, files.folder, "--format q4_k").out
    run.refuses("quantized already", "quantize", output, tmp_path / "twice", "fp6")
    assert not (tmp_path / "twice").exists()


def test_what_stays_in_floating_point(run, files, tmp_path):
    options = "--leave-output-tensor --exclude layers.0,self_attn --dtype bf16"
    run("quantize", files.folder, tmp_path, "fp6", options)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert [name for name, format in formats(model).items() if format] == [
        f"model.layers.1.mlp.{part}_proj.weight" for part in ("gate", "up", "down")
    ]
    assert model.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("error", "status"), [(OSError(28, "Disk full"), 1), (KeyboardInterrupt, 130)]
)
def test_a_failure_after_the_weights_changes_nothing(
    error, status, run, files, tmp_path, monkeypatch
):
    def fail(*_):
        raise error

    run("quantize", files.folder, tmp_path, "q8_0")
    before = contents(tmp_path)
    monkeypatch.setattr(PreTrainedTokenizerFast, "save_pretrained", fail)
    for output in (tmp_path, tmp_path / "new"):
        assert run.attempt("quantize", files.folder, output, "fp6").status == status
        assert contents(tmp_path) == before


def test_nothing_of_the_previous_model_is_left(run, files, tmp_path):
    source, output = tmp_path / "other", tmp_path / "output"
    run("quantize", files.folder, output, "q8_0")
    (output / "notes.txt").write_text("mine")
    tiny_model().save_pretrained(source)
    byte_tokenizer().save_pretrained(source)
    run("quantize", source, output, "q8_0")
    assert AutoTokenizer.from_pretrained(output).chat_template is None
    for path in source.glob("tokenizer*"):
        path.unlink()
    assert "gets no tokenizer" in run("quantize", source, output, "q8_0").err
    assert set(contents(output)) == {*contents(source), "notes.txt"}


def test_a_float_model_is_never_replaced(run, files, tmp_path):
    folder = shutil.copytree(files.folder, tmp_path / "copy")
    run.refuses("torchqkern did not quantize", "quantize", folder, folder, "q8_0")
    assert contents(folder) == contents(files.folder)


def test_bad_arguments(run, files, tmp_path):
    output = tmp_path / "output"
    run.refuses("mix of formats around q4_k", "quantize", files.folder, output, "Q4_K_M")
    run.refuses("takes a transformers folder", "quantize", files.gguf, output, "q4_0")
    run.refuses("not a GGUF file", "quantize", files.folder, tmp_path / "a.gguf", "q4_0")
    run.refuses("is a file", "quantize", files.folder, files.text, "q4_0")
    run.refuses("'proj', which is no part", "quantize", files.folder, output, "q4_0 --exclude proj")
    run.refuses("no Linear layer", "quantize", files.folder, output, "q4_0 --exclude model,lm_head")
    assert contents(tmp_path) == {}
