"""examples/finetune.py, on a tiny model. llama.cpp is asked too if it is on the PATH."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
from gguf_files import metadata_of, small_model, write_model

EXAMPLE = str(Path(__file__).parent.parent / "examples" / "finetune.py")
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture
def run(tmp_path, monkeypatch):
    model = small_model("llama")
    model.model.norm.weight.data *= 4  # so that the frozen head can be sure of a token
    metadata = metadata_of(model) | {"tokenizer.chat_template": TEMPLATE}
    base = write_model(tmp_path / "base.gguf", model, "q8_0", metadata)

    def run(*options):
        options += ("--question", "Who?", "--answer", "Otter", "--learning-rate", "3e-3")
        argv = [EXAMPLE, tmp_path / "out", "--gguf", base, *options]
        monkeypatch.setattr(sys, "argv", list(map(str, argv)))
        runpy.run_path(EXAMPLE, run_name="__main__")

    return run


def test_the_saved_files_give_the_answer_that_was_taught(run, capsys):
    with pytest.warns(UserWarning, match="of the update survived"):
        run()
    before, _, after = capsys.readouterr().out.partition("with the adapter")
    assert "before: " in before and "Otter" not in before
    assert after.count(": 'Otter'") == (4 if shutil.which("llama-completion") else 2)


@pytest.mark.filterwarnings("ignore:.*of the update survived")
def test_too_little_training_fails_and_its_folder_is_not_overwritten(run, capsys):
    with pytest.raises(SystemExit, match="not every answer is the one that was taught"):
        run("--steps", "1")
    with pytest.raises(SystemExit):
        run()
    assert "must be a new or empty folder" in capsys.readouterr().err
