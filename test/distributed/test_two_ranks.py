"""Runs the tests of on_each_rank/ in two gloo processes, under torchrun."""

from pathlib import Path

import pytest
from hub import skip_if_unreachable
from huggingface_hub import snapshot_download
from support import torchrun

FOLDER = Path(__file__).parent / "on_each_rank"


def run_on_two_ranks(*names):
    files = [FOLDER / name for name in names]
    output = torchrun("-m", "pytest", "-xq", "-p", "no:cacheprovider", *files)
    assert output.count(" passed") == 2 and " skipped" not in output, output


def test_layers_and_small_models():
    run_on_two_ranks("layers.py", "changes.py", "models.py", "hybrids.py", "data_parallel.py")


@pytest.mark.download
def test_granite():
    with skip_if_unreachable():
        snapshot_download(
            "ibm-granite/granite-3.1-1b-a400m-instruct", allow_patterns=["*.json", "*.safetensors"]
        )
    run_on_two_ranks("granite.py")
