"""Runs the examples of the manual: each page's `python` blocks, in order, as one program."""

import re
from pathlib import Path

import pytest
import torch

import torchqkern as tq

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Each block, padded so that a traceback gives the page's own line numbers."""
    text = page.read_text()
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def case(page):
    downloads = any("from_pretrained" in code for code in examples(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.download] * downloads)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if examples(page)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in examples(page):
        if re.search(r"[\"'.]cuda\b", code) and not torch.cuda.is_available():
            compile(code, str(page), "exec")
            continue
        try:
            exec(compile(code, str(page), "exec"), names)
        except OSError as error:
            if "from_pretrained" not in code:
                raise
            pytest.skip(f"the model could not be downloaded: {error}")


def test_every_public_name_is_documented():
    api = (ROOT / "docs" / "api.md").read_text()
    names = [f"tq.{name}" for name in tq.__all__] + [f"tq.nn.{name}" for name in tq.nn.__all__]
    assert [name for name in names if name not in api] == []


def test_every_op_is_documented_with_its_schema():
    page = " ".join((ROOT / "docs" / "ops.md").read_text().split())
    schemas = [str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("torchqkern::")]
    public = [s.removeprefix("torchqkern::") for s in schemas if "::_" not in s]
    assert public and [schema for schema in public if schema not in page] == []
