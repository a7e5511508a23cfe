"""Text from a user's files, and their names, stays text on a terminal."""

import json
import shutil
import sys

import pytest
from gguf_files import metadata_of, small_model, write_model

from torchqkern.cli import _sampling

ESCAPES, SPELLED = "\x1b]0;a\x07\x9b2J\u202e", r"\x1b]0;a\x07\x9b2J\u202e"


def assert_plain(done):
    text = done.out + done.err
    assert SPELLED in text and text.replace("\n", "").isprintable(), text


@pytest.mark.parametrize("verbose", ["", "-v"])
def test_errors_and_logs(verbose, run, files, tmp_path):
    template = {"tokenizer.chat_template": f"{{{{ raise_exception('{ESCAPES}') }}}}"}
    path = write_model(
        tmp_path / "m.gguf", small_model(), "q8_0", metadata_of(files.model) | template
    )
    folder = shutil.copytree(files.folder, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"model_type": ESCAPES}))
    (tmp_path / ESCAPES).write_text("no model")
    for model in (path, folder, tmp_path / ESCAPES):
        assert_plain(run.attempt("generate -p a", verbose, "-m", model))
    assert_plain(run.attempt("info", verbose, [ESCAPES]))


def test_reports(run, files, tmp_path):
    model = shutil.copy(files.gguf, tmp_path / f"{ESCAPES}.gguf")
    assert_plain(run("bench -p 1 -n 0 -r 1 -m", model))
    assert_plain(run("quantize", files.folder, tmp_path / ESCAPES, "q8_0"))
    report = tmp_path / f"{ESCAPES}.json"
    row = {"n_prompt": 1, "n_gen": 0, "avg_ts": 1, "stddev_ts": 0}
    report.write_text(json.dumps([row | {"model_filename": f"a\nb\ud800{ESCAPES}"}]))
    done = run("bench compare", report, report)
    assert_plain(done)
    assert r"| a b\ud800\x1b" in done.out


@pytest.mark.parametrize("is_terminal", [True, False])
def test_an_answer_is_spelled_out_on_a_terminal_alone(is_terminal, run, files, monkeypatch):
    text = f"é\t{ESCAPES}\r\n世"
    ids = iter(files.tokenizer.encode(text + "<|im_end|>"))
    monkeypatch.setattr(_sampling.Sampler, "__call__", lambda *_: next(ids))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    out = run("generate -p a -m", files.gguf).out
    assert out == (f"é\t{SPELLED}\n世" if is_terminal else text) + "\n"
