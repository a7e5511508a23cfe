"""Runs the examples of the manual: each page's `python` blocks, in order, as one program.

cli/test_manual.py runs the examples of the command line.
"""

import re
from pathlib import Path

import huggingface_hub
import pytest
import torch
from gguf_files import small_model, write_model
from hub import skip_if_unreachable
from support import torchrun
from transformers import AutoConfig

import torchqkern as tq

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOWNLOADS = re.compile(r"from_pretrained|pipeline\(")


def examples(page):
    """Each block, padded so that a traceback gives the page's own line numbers."""
    text = page.read_text()
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def case(page):
    downloads = any(DOWNLOADS.search(code) for code in examples(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.download] * downloads)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if examples(page)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = "".join(examples(page)), {}
    for name in set(re.findall(r'"([\w-]+\.gguf)"', text)):  # a small one stands in
        write_model(tmp_path / name, small_model("granitemoe"))
    if "init_process_group" in text:
        Path("page.py").write_text(text)
        torchrun("page.py")
        return
    for code in examples(page):
        gpu = re.search(r"[\"'.](cuda|mps)\b", code)
        if gpu and not getattr(torch, gpu[1]).is_available():
            compile(code, str(page), "exec")
            continue
        with skip_if_unreachable():
            exec(compile(code, str(page), "exec"), names)


def test_only_a_hub_that_cannot_be_reached_skips_an_example(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(pytest.skip.Exception), skip_if_unreachable():
        AutoConfig.from_pretrained("someone/model", cache_dir=tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(BaseException) as caught, skip_if_unreachable():
        AutoConfig.from_pretrained(tmp_path)
    assert caught.type is OSError


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_is_left_out_and_every_link_leads_somewhere(page):
    text = page.read_text()
    assert set(re.findall(r"^```(\w+)", text, re.MULTILINE)) <= {"python", "sh"}
    for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_every_public_name_is_documented():
    api = (ROOT / "docs" / "api.md").read_text()
    names = [f"tq.{name}" for name in tq.__all__] + [f"tq.nn.{name}" for name in tq.nn.__all__]
    names += [f"`{name}`" for name in tq.distributed.__all__]
    assert [name for name in names if name not in api] == []


def test_every_op_is_documented_with_its_schema():
    page = " ".join((ROOT / "docs" / "ops.md").read_text().split())
    schemas = [str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("torchqkern::")]
    public = [s.removeprefix("torchqkern::") for s in schemas if "::_" not in s]
    assert public and [schema for schema in public if schema not in page] == []
