"""Runs each `torchqkern` line of the manual's shell examples, on a small model."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHORT = {"imatrix": "-c 32", "generate": "-n 4", "perplexity": "-c 32", "bench": "-p 8 -n 2 -r 1"}
SHORT["serve"] = "--port 0 --kv-memory 1M"


def commands(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return re.findall(r"^torchqkern (.*)", "".join(blocks), re.MULTILINE)


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if commands(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_run(page, run, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: print("would serve until stopped"))
    shutil.copytree(files.folder, "HuggingFaceTB/SmolLM2-135M-Instruct")
    shutil.copy(files.text, "text.txt")
    for line in commands(page):
        command, _, target = line.partition(" > ")
        words = shlex.split(command, comments=True)
        reads = words[0] not in ("imatrix", "quantize")
        for name in (word for word in words if reads and word.endswith(".gguf")):
            shutil.copy(files.gguf, name)
        out = run(words, "" if "compare" in words else SHORT.get(words[0], "")).out
        assert out
        for name in {target, "a.json"} if target else ():  # the second is llama-bench's
            Path(name).write_text(out)
