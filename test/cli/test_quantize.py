"""quantize."""

import shutil
import signal

import pytest
import torch
from gguf_files import TEMPLATE, small_model
from support import assert_same
from tiny_models import byte_tokenizer, contents, formats, logits, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import torchqkern as tq
from torchqkern.cli import _models


def test_the_folder_holds_what_quantize_gives(run, files, tmp_path):
    expected = AutoModelForCausalLM.from_pretrained(files.folder)
    report = tq.quantize_(expected, "q4_k")
    output = tmp_path / "new" / "q4"
    _, out, err = run("quantize", files.folder, output, "Q4_K")
    assert out == f"{report}\nsaved in {output}\n"
    assert err == "torchqkern: warning: 78% of the weights are in q5_0, and 0% in q4_k\n"
    assert_same(logits(AutoModelForCausalLM.from_pretrained(output)), logits(expected))
    assert AutoTokenizer.from_pretrained(output).chat_template.endswith(TEMPLATE)
    generate = "generate -p hello -n 8 --temp 0 --dtype f32 -m"
    assert run(generate, output).out == run(generate, files.folder, "--format q4_k").out
    run.refuses("quantized already", "quantize", output, tmp_path / "twice", "fp6")
    assert not (tmp_path / "twice").exists()


@pytest.mark.parametrize(("option", "head"), [("", "q8_0"), ("--output-tensor-type Q5_1", "q5_1")])
def test_the_head_has_its_own_format(option, head, run, tmp_path):
    tiny = small_model(vocab_size=2048, tie_word_embeddings=True)  # mostly head
    tiny.save_pretrained(tmp_path / "float")
    err = run("quantize", tmp_path / "float", tmp_path / "q4", "q4_0", option).err
    found = formats(AutoModelForCausalLM.from_pretrained(tmp_path / "q4"))
    assert found["model.embed_tokens.weight"] == head and "of the weights" not in err
    assert found["model.layers.0.mlp.up_proj.weight"] == "q4_0"


def test_what_stays_in_floating_point(run, files, tmp_path):
    options = "--leave-output-tensor --exclude layers.0,self_attn --dtype bf16"
    run("quantize", files.folder, tmp_path, "fp6", options)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert [name for name, format in formats(model).items() if format] == [
        f"model.layers.1.mlp.{part}_proj.weight" for part in ("gate", "up", "down")
    ]
    assert model.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("error", "status"),
    [(OSError(28, "Disk full"), 1), (KeyboardInterrupt, 130), (signal.SIGTERM, 143)],
)
def test_a_failure_after_the_weights_changes_nothing(
    error, status, run, files, tmp_path, monkeypatch
):
    def fail(*_):
        if error is signal.SIGTERM:
            signal.getsignal(error)(error, None)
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
    (output / ".DS_Store").write_text("")
    tiny_model().save_pretrained(source)
    byte_tokenizer().save_pretrained(source)
    run("quantize", source, output, "q8_0")
    assert AutoTokenizer.from_pretrained(output).chat_template is None
    for path in source.glob("tokenizer*"):
        path.unlink()
    assert "gets no tokenizer" in run("quantize", source, output, "q8_0").err
    assert set(contents(output)) == {*contents(source), ".DS_Store", ".torchqkern-files.json"}


def test_a_float_model_is_never_replaced(run, files, tmp_path):
    folder = shutil.copytree(files.folder, tmp_path / "copy")
    (tmp_path / "link").symlink_to(folder)
    for output in (folder, tmp_path / "link", tmp_path / "absent/../copy"):
        run.refuses("which quantize did not write", "quantize", folder, output, "q8_0")
        assert contents(folder) == contents(files.folder)


def add_an_adapter(folder):
    (folder / "adapter_config.json").write_text("{}")
    byte_tokenizer().save_pretrained(folder)


def save_another_model(folder):
    model = tiny_model()
    tq.quantize_(model, "q8_0")
    model.save_pretrained(folder)


def link_a_template(folder):
    (folder.parent / "mine").write_text("mine")
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    (folder / "chat_template.jinja").symlink_to(folder.parent / "mine")


@pytest.mark.parametrize("after_a_run", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        add_an_adapter,
        save_another_model,
        link_a_template,
        lambda folder: (folder / "chat_template.jinja").write_text("mine"),
    ],
)
def test_a_folder_with_a_users_file_is_refused_whole(change, after_a_run, run, files, tmp_path):
    output = tmp_path / "output"
    output.mkdir()
    if after_a_run:
        run("quantize", files.folder, output, "q8_0")
    change(output)
    before = contents(output)
    run.refuses("choose a new or empty folder", "quantize", files.folder, output, "q4_0")
    assert contents(output) == before


def test_a_file_that_appears_during_the_work_is_kept(run, files, tmp_path, monkeypatch):
    load, mine = _models.load_tokenizer, tmp_path / "tokenizer.json"
    monkeypatch.setattr(_models, "load_tokenizer", lambda s: mine.write_text("mine") and load(s))
    run.refuses("holds tokenizer.json", "quantize", files.folder, tmp_path, "q8_0")
    assert contents(tmp_path) == {"tokenizer.json": b"mine"}


def test_an_adapter_beside_the_model_is_refused(run, files, tmp_path):
    peft = pytest.importorskip("peft")
    source = shutil.copytree(files.folder, tmp_path / "source")
    model = AutoModelForCausalLM.from_pretrained(source)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(source)
    run.refuses("has an adapter", "quantize", source, tmp_path / "output", "q8_0")


def test_bad_arguments(run, files, tmp_path):
    output = tmp_path / "output"
    run.refuses("quantized already", "quantize", files.gguf, output, "q4_0")
    both = "q4_0 --output-tensor-type q8_0 --leave-output-tensor"
    run.refuses("give one of them", "quantize", files.folder, output, both)
    run.refuses("is a file", "quantize", files.folder, files.text, "q4_0")
    run.refuses("'proj', which is no part", "quantize", files.folder, output, "q4_0 --exclude proj")
    run.refuses("no Linear layer", "quantize", files.folder, output, "q4_0 --exclude model,lm_head")
    assert contents(tmp_path) == {}
