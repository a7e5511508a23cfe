"""A file that changes while it loads gives one model or an error, and never a mix of two."""

import os
from pathlib import Path

import pytest
import torch
from gguf_files import small_model, write_model
from support import assert_same

from torchqkern._gguf import GgufFile, file
from torchqkern.hf import load_gguf

IDS = torch.arange(3, 33)[None]


@pytest.fixture
def paths(tmp_path):
    return [write_model(tmp_path / name, small_model()) for name in ("a.gguf", "b.gguf")]


def after_call(monkeypatch, owner, name, count, change):
    function, calls = getattr(owner, name), []

    def interrupted(*args):
        calls.append(function(*args))
        if len(calls) == count:
            change()
        return calls[-1]

    monkeypatch.setattr(owner, name, interrupted)


def renamed_over(path, other):
    other.replace(path)


def moved_aside(path, other):
    path.rename(path.with_suffix(".old"))
    other.rename(path)


def deleted(path, other):
    path.unlink()


def rewritten(path, other):
    path.write_bytes(other.read_bytes())


def rewritten_with_its_old_time(path, other):
    status = path.stat()
    rewritten(path, other)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncated(path, other):
    os.truncate(path, 1000)


@pytest.mark.parametrize("change", [renamed_over, moved_aside, deleted])
def test_the_file_that_was_opened_is_the_one_that_loads(change, paths, monkeypatch):
    expected = load_gguf(paths[0])(IDS).logits
    after_call(monkeypatch, GgufFile, "read", 5, lambda: change(*paths))
    assert_same(load_gguf(paths[0])(IDS).logits, expected)


@pytest.mark.parametrize("change", [rewritten, rewritten_with_its_old_time, truncated])
def test_writing_to_it_is_an_error(change, paths, monkeypatch):
    after_call(monkeypatch, GgufFile, "read", 5, lambda: change(*paths))
    with pytest.raises(ValueError, match=r"a\.gguf changed while it was being read"):
        load_gguf(paths[0])


def test_shards_that_are_replaced_while_they_are_opened(tmp_path, monkeypatch):
    for name in "ab":
        write_model(tmp_path / f"{name}.gguf", small_model(), split_max_tensors=8)

    def replace_all():
        for path in list(tmp_path.glob("b-*")):
            path.replace(path.with_name("a" + path.name[1:]))

    after_call(monkeypatch, file._Shard, "check_unchanged", 1, replace_all)
    with pytest.raises(ValueError, match="changed while it was being read"):
        load_gguf(tmp_path / "a-00001-of-00003.gguf")


@pytest.mark.parametrize("format", ["q8_0", "bf16"])
def test_a_loaded_model_no_longer_needs_its_file(format, paths):
    model = load_gguf(write_model(paths[0], small_model(), format))
    expected = model(IDS).logits
    assert paths[0] not in [link.resolve() for link in Path("/proc/self/fd").glob("*")]
    rewritten(*paths)
    assert_same(model(IDS).logits, expected)
