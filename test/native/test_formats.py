"""A format is its description, its reference, and one file for each back end that it names."""

import dataclasses
import math
import re
from pathlib import Path

import pytest
import torch

import torchqkern as tq
from tools.native_build import CSRC, ROOT
from torchqkern import reference
from torchqkern._backends.layout import packed_shape
from torchqkern._formats import GGML, KV_NUMBERS, lookup, random_canonical, source
from torchqkern._formats.description import BACKENDS

# As in docs/developing.md.
RECIPE = [
    "torchqkern/_formats/ggml/NAME.py",
    "torchqkern/reference/ggml.py",
    *(f"csrc/{backend}/formats/NAME.h" for backend in BACKENDS),
]
OWN_FILES = {step.replace("NAME", name) for step in RECIPE for name in GGML}
SUFFIXES = {".py", ".h", ".cpp", ".cu", ".cuh", ".metal"}


def formats_named(*folders):
    """For each source file but the formats' own, those that its code names."""
    named = {}
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*")):
        if path.suffix in SUFFIXES and (name := path.relative_to(ROOT).as_posix()) not in OWN_FILES:
            code = re.sub("#.*" if path.suffix == ".py" else "//.*", "", path.read_text()).lower()
            named[name] = [format for format in GGML if format in code]
    return named


def test_the_docs_give_this_recipe():
    recipe = (ROOT / "docs/developing.md").read_text().partition("## Adding a format")[2]
    assert re.findall(r"^\| `(.+?)` \|", recipe.partition("\n## ")[0], re.M) == RECIPE


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_back_end_has_a_file_for_each_format_that_names_it(backend):
    files = {path.stem for path in (CSRC / backend / "formats").glob("*.h")} - {"fpx"}
    assert files == set(source.ggml_on(backend))


def test_no_other_native_or_build_file_names_a_format():
    named = formats_named("csrc", "tools")
    del named["tools/installed_job.py"]  # a user's program
    assert len(named) > 100 and {name: found for name, found in named.items() if found} == {}


def test_no_python_file_lists_the_formats():
    """One may choose a few, as a default or an example."""
    named = formats_named("torchqkern", "benchmarks", "examples")
    mixes = "torchqkern/_weights/mixes.py", "benchmarks/model_quality.py"
    assert [name for name, found in named.items() if len(found) > len(GGML) // 2] == []
    assert [name for name, found in named.items() if "q3_k" in found and name not in mixes] == []


def test_a_table_is_written_in_its_description_and_in_the_reference_alone():
    paths = [path for folder in ("csrc", "torchqkern") for path in (ROOT / folder).rglob("*")]
    texts = {p: re.sub(r"\s", "", p.read_text()) for p in paths if p.suffix in SUFFIXES}
    (levels,) = lookup("iq4_xs").tables
    written = ",".join(map(str, levels.entries))
    assert {p.name for p, text in texts.items() if written in text} == {"iq4_nl.py", "ggml.py"}


def test_numbers_and_sizes_are_ggmls():
    gguf = pytest.importorskip("gguf")
    for format in map(lookup, GGML):
        kind = gguf.GGMLQuantizationType[format.name.upper()]
        assert format.number == kind
        assert (format.block, format.row_bytes(format.block)) == gguf.GGML_QUANT_SIZES[kind]
        assert format.fallback is None or lookup(format.fallback).block < format.block
    assert all(gguf.GGMLQuantizationType[name.upper()] == n for name, n in KV_NUMBERS.items())


@pytest.mark.parametrize("format", GGML)
def test_random_blocks_have_moderate_scales(format):
    """Which they would not, if the description missed an exponent."""
    data, scales = random_canonical(format, 64, 1024)
    values = reference.dequantize(data, scales, format, 1024)
    assert 1e-4 < values.abs().mean() < 2 and values.abs().max() < 64
    assert len(data.unique()) >= (243 if lookup(format).usual_bytes else 256)


@pytest.mark.parametrize("format", GGML)
def test_a_packed_weight_is_within_a_tenth_of_its_size_in_a_file(format):
    spec = lookup(format)
    for device in map(torch.device, BACKENDS):
        held = math.prod(packed_shape(spec, 64, 2048, device)) + 4 * spec.scale_count(64)
        assert 1 <= held / (64 * spec.row_bytes(2048)) <= 1.1


def test_what_a_format_lacks_is_an_error():
    bare = dataclasses.replace(lookup("q6_k"), name="bare", encoder=None, backends=("cpu",))
    with pytest.raises(ValueError, match=r"bare has no encoder.* quantize to one of q4_0, "):
        bare.check_encoder()
    for device in ("cuda", "mps"):
        with pytest.raises(ValueError, match=f"bare has no kernels for {device}, only for cpu;"):
            packed_shape(bare, 16, 256, torch.device(device))
    assert packed_shape(bare, 16, 256, torch.device("meta")) == (1, 16 * 210)
    with pytest.raises(ValueError, match="bare needs an encoder, every back end and blocks of 32"):
        dataclasses.replace(bare, kv=True)


def test_info_says_what_each_format_has():
    formats = tq.info()["formats"]
    for name in formats["ggml"]:
        files = {backend: Path(CSRC, backend, "formats", f"{name}.h") for backend in BACKENDS}
        for backend, file in files.items():
            assert (name in formats[f"on_{backend}"]) == file.exists()
        has_encoder = files["cpu"].exists() and "void encode<" in files["cpu"].read_text()
        assert (name in formats["with_encoder"]) == has_encoder
