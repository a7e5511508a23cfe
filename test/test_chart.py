"""benchmarks.chart, on made-up reports."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import chart

ROOT = Path(__file__).parent.parent
SETTING = {"cpu": "Abacus", "isa": "avx2", "threads": 2, "torch": "2.13"}
ROWS = [
    {"M": 512, "vs ggml": 1.0, "vs ik": 1.5},
    {"M": 512, "vs ggml": 9.0, "vs ik": 1.5},
    {"M": 512, "vs bf16": 50.0},
    {"M": 64, "vs ggml": 2.0, "vs ik": 1.25},
    {"model": "mixtral", "tokens": 1, "vs ggml": 1.1, "vs ik": 0.9},
    {"model": "gemma2-9b", "phase": "prefill", "vs ggml": 10.0, "vs ik": 3.0},
    {"model": "tiny", "phase": "prompt", "depth": 0, "vs ggml": 2.9},
    {"model": "tiny", "phase": "decode", "depth": 0, "vs ggml": 0.8},
    {"model": "tiny", "phase": "decode", "depth": 4096, "vs ik": 1.4},
]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def report(root, rows=ROWS, **setting):
    path = root / f"report{len(list(root.iterdir()))}.json"
    path.write_text(json.dumps({"setting": SETTING | setting, "rows": rows}))
    return str(path)


def test_reports_become_a_table_and_a_chart_that_the_summary_alone_gives_again(root):
    chart.main([report(root), "--root", str(root)])
    readme, svg = (root / "README.md").read_text(), (root / "docs/speed.svg").read_text()
    assert (
        "| work | prompt | 2 to 64 tokens | decode |\n|---|--:|--:|--:|\n"
        "| linear | 3.00 / 1.50 | 2.00 / 1.25 |  |\n"
        "| MoE experts |  |  | 1.10 / 0.90 |\n"
        "| softcapped attention | 10.00 / 3.00 |  |  |\n"
        "| whole models | 2.90 / - |  | 0.80 / - |\n"
        "| whole models, depth 4,096 |  |  | - / 1.40 |\n<!-- end -->"
    ) in readme
    assert {"linear", "decode", "3.00", "0.90"} <= set(ElementTree.fromstring(svg).itertext())
    shutil.copy(ROOT / "README.md", root)
    (root / "docs/speed.svg").unlink()
    chart.main(["--root", str(root)])
    assert (root / "README.md").read_text() == readme
    assert (root / "docs/speed.svg").read_text() == svg


@pytest.mark.parametrize(
    ("options", "message"), [({"threads": 4}, "'threads': 4"), ({"rows": ROWS[2:3]}, "no ratio")]
)
def test_reports_that_do_not_belong_are_refused(options, message, root, capsys):
    with pytest.raises(SystemExit):
        chart.main([report(root), report(root, **options), "--root", str(root)])
    assert message in capsys.readouterr().err
    assert list((root / "docs").iterdir()) == []
