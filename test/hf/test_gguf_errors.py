"""Files that are not the model they claim to be: each gets one line that names it and the cause."""

import os
import random
import struct
import tracemalloc
import warnings

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFEndian
from gguf_files import metadata_of, small_model, tensors_of, write

from torchqkern._gguf import GgufFile
from torchqkern.hf import load_gguf, load_gguf_tokenizer

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture(scope="module")
def parts():
    model = small_model("mixtral")
    return metadata_of(model), tensors_of(model)


@pytest.fixture
def path(tmp_path, parts):
    return write(tmp_path / "model.gguf", *parts)


def assert_refused(path, cause, load=load_gguf, culprit=None):
    with pytest.raises((ValueError, OSError)) as caught:
        load(path)
    message = str(caught.value)
    assert cause in message and str(culprit or path) in message and "\n" not in message


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


def tensor(name, *shape, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


@pytest.mark.parametrize("load", [load_gguf, load_gguf_tokenizer])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"<!DOCTYPE html>\n<html>", "not a GGUF file"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"GGUF\1\0\0\0", "version 1"),
        (b"GGUF\4\0\0\0", "version 4"),
        (b"GGUF", "truncated"),
        (header(0, 0), "lacks the key"),
    ],
)
def test_what_is_no_gguf_model(content, cause, load, path):
    path.write_bytes(content)
    assert_refused(path, cause, load)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (header(2**60, 0), "tensors"),
        (header(0, 2**60), "metadata keys"),
        (header(0, 1, struct.pack("<Q", 2**60)), "claims at least"),
        (header(0, 1, struct.pack("<Q", 2**28)), "claims at least"),
        (header(0, 1, text(b"k") + struct.pack("<IIQ", 9, 8, 2**40)), "items in 'k'"),
        (header(0, 1, text(b"k") + struct.pack("<IIQ", 9, 9, 1)), "unknown value type 9"),
        (header(0, 2**16), "a key in its header is empty"),
        (header(0, 2, 2 * (text(b"k") + struct.pack("<II", 4, 0))), "'k' appears twice"),
        (header(2, 0, 2 * tensor(b"t", 8)), "'t' appears twice"),
        (header(1, 0, tensor(b"t" * 64, 8)), "over 63 bytes"),
        (header(0, 1, text(b"general.alignment") + struct.pack("<I?", 7, 1)), "must be a uint32"),
        (header(2, 0, tensor(b"a", 8, offset=32) + tensor(b"b", 8)), "is 32, and must be 0"),
        (header(2, 0, tensor(b"a", 8) + tensor(b"b", 8, offset=64)), "is 64, and must be 32"),
        (header(2, 0, tensor(b"a", 1) + tensor(b"b", 8, offset=4)), "is 4, and must be 32"),
        (header(1, 0, text(b"t") + struct.pack("<I", 2**31)), "dimensions"),
        (header(1, 0, tensor(b"t", 2**62, 2**62)), "truncated"),
        (header(1, 0, tensor(b"t", 8, offset=2**63)), "does not follow"),
        (header(1, 0, tensor(b"t", 33, kind=Type.Q8_0)), "Q8_0 cannot hold"),
        (header(1, 0, tensor(b"t", 8, kind=999)), "type 999"),
        (header(2, 0, tensor(b"a", 64) + tensor(b"b", 64)), "overlaps"),
        (header(0, 1, text(b"general.alignment") + struct.pack("<II", 4, 0)), "power of two"),
    ],
)
def test_absurd_headers_take_little_memory_even_in_a_large_file(content, cause, path):
    with path.open("wb") as file:
        file.write(content)
        file.truncate(1 << 30)
    tracemalloc.start()
    try:
        assert_refused(path, cause, GgufFile)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kept", [0.0001, 0.001, 0.01, 0.5, 0.999])
def test_a_truncated_file(kept, path):
    content = path.read_bytes()
    path.write_bytes(content[: int(kept * len(content))])
    assert_refused(path, "truncated")


@pytest.mark.parametrize("name", ["token_embd.weight", "blk.1.attn_q.weight", "output.weight"])
@pytest.mark.parametrize(("kind", "shift"), [(Type.Q8_0, 1), (Type.Q4_0, 0)])
def test_a_tensor_with_another_offset_or_type(name, kind, shift, path):
    assert list(GgufFile(path).tensors)[-1] == "output.weight"  # which nothing follows
    content = bytearray(path.read_bytes())
    place = content.index(text(name.encode())) + len(text(name.encode())) + 4 + 2 * 8
    old, offset = struct.unpack_from("<IQ", content, place)
    assert old == Type.Q8_0
    struct.pack_into("<IQ", content, place, kind, offset + shift)
    path.write_bytes(content)
    assert_refused(path, "is damaged: tensor")


def test_another_alignment_and_bytes_after_the_last_tensor_are_no_damage(path):
    start = header(2, 1, text(b"general.alignment") + struct.pack("<II", 4, 256))
    start += tensor(b"a", 1) + tensor(b"b", 2, offset=256)
    path.write_bytes(start.ljust(512, b"\0") + struct.pack("<2f", 3, 4) + b"signature" * 99)
    assert GgufFile(path).read("b").floats(torch.float32).tolist() == [3, 4]


@pytest.mark.parametrize(
    "place", ["architecture", "key", "refused key", "value", "tensor", "merge"]
)
def test_the_files_text_is_escaped_and_cut_short(place, path, parts):
    evil = "\x1b]0;x\x07\x9b2J\u202e"
    long = evil * 10_000
    changes = {
        "architecture": {"general.architecture": long},
        "key": {f"llama.{n}{long}": 1 for n in range(20)},
        "refused key": {f"llama.rope.{n}{long}": 1 for n in range(20)},
        "value": {"llama.rope.scaling.type": long},
        "merge": {"tokenizer.ggml.merges": [f"{long} b"]},
    }
    tensors = {evil: (torch.ones(1), Type.F32)} if place == "tensor" else {}
    write(path, parts[0] | changes.get(place, {}), parts[1] | tensors)
    with warnings.catch_warnings(), pytest.raises((ValueError, UserWarning)) as caught:
        warnings.simplefilter("error", UserWarning)
        (load_gguf_tokenizer if place == "merge" else load_gguf)(path)
    assert str(caught.value).isprintable() and len(str(caught.value)) < 1500


def test_a_big_endian_file(path, parts):
    write(path, parts[0], {}, endianess=GGUFEndian.BIG)
    assert_refused(path, "big-endian")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'; deepseek2, gemma2,"),
        ({"llama.block_count": 2**30}, "at most 1,024"),
        ({"llama.block_count": 3}, "lacks the tensor blk.2."),
        ({"llama.block_count": 1}, "no place for its tensor 'blk.1."),
        ({"llama.block_count": "2"}, "block_count must be a whole number"),
        ({"llama.embedding_length": 2**40}, "embedding_length must be from 1"),
        ({"llama.embedding_length": 2**30}, "token_embd.weight has shape"),
        ({"llama.feed_forward_length": None}, "lacks the key llama.feed_forward_length"),
        ({"llama.feed_forward_length": 2**30, "llama.expert_count": 2**30}, "inconsistent"),
        ({"llama.attention.head_count": 0}, "head_count must be from 1"),
        ({"llama.attention.head_count_kv": 3}, "no multiple of its 3 KV heads"),
        ({"llama.attention.key_length": 2**30}, "size as 1,073,741,824"),
        ({"llama.attention.layer_norm_rms_epsilon": float("nan")}, "must be a finite number"),
        ({"llama.attention.causal": False}, "bidirectional"),
        ({"llama.expert_used_count": 5}, "5 of 4 experts"),
        ({"llama.rope.dimension_count": 8}, "dimension_count to 8"),
        ({"llama.rope.scaling.type": "new"}, "must be one of none, linear"),
        ({"llama.rope.scaling.type": "longrope"}, "lacks the tensor rope_factors_short"),
        ({"tokenizer.ggml.eos_token_id": 9999}, "eos_token_id is 9,999"),
    ],
)
def test_metadata_that_contradicts_the_tensors(changes, cause, path, parts):
    assert_refused(write(path, parts[0] | changes, parts[1]), cause)


def test_a_missing_tensor_and_one_that_cannot_be_decoded(path, parts):
    metadata, tensors = parts[0], dict(parts[1])
    del tensors["blk.1.attn_v.weight"]
    assert_refused(write(path, metadata, tensors), "lacks the tensor blk.1.attn_v.weight")
    tensors["blk.1.attn_v.weight"] = torch.zeros(32, 64, dtype=torch.int32), Type.I32
    assert_refused(write(path, metadata, tensors), "I32, which cannot be decoded")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "rwkv"}, "of the kind 'rwkv'"),
        ({"pre": "unheard-of"}, "splits words as 'unheard-of'"),
        ({"merges": None}, "lacks the key tokenizer.ggml.merges"),
        ({"merges": ["no such"]}, "makes no tokenizer"),
        ({"tokens": [1, 2]}, "tokens must be a list of str"),
        ({"token_type": [1]}, "has 1 items"),
    ],
)
def test_a_vocabulary_that_cannot_be_used(changes, cause, path, parts):
    changes = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    assert_refused(write(path, parts[0] | changes, {}), cause, load_gguf_tokenizer)


def test_a_shard_that_is_missing_or_is_something_else(tmp_path, parts):
    write(tmp_path / "m.gguf", *parts, split_max_tensors=8)
    first, second, third = (tmp_path / f"m-0000{n}-of-00003.gguf" for n in (1, 2, 3))
    second.unlink()
    assert_refused(first, "is missing: it is shard 2 of 3", culprit=second)
    second.write_bytes(LFS_POINTER)
    assert_refused(first, "Git LFS pointer", culprit=second)
    second.write_bytes(third.read_bytes())
    assert_refused(first, "says that it is shard 3 of 3", culprit=second)
    assert_refused(first.rename(tmp_path / "renamed.gguf"), "says that it is shard 1 of 3")


def test_a_shard_of_a_model_with_other_tensors(tmp_path, parts):
    more = parts[1] | {"rope_freqs.weight": (torch.ones(8), Type.F32)}
    write(tmp_path / "a.gguf", *parts, split_max_tensors=9)
    write(tmp_path / "b.gguf", parts[0], more, split_max_tensors=9)
    second = (tmp_path / "b-00002-of-00003.gguf").replace(tmp_path / "a-00002-of-00003.gguf")
    assert_refused(second, "has another 'split.tensors.count'")


def test_a_group_from_before_init_process_group_is_not_taken_for_no_group(path):
    with pytest.raises(ValueError, match=r"shard_over is None.*init_process_group"):
        load_gguf(path, shard_over=torch.distributed.group.WORLD)


def test_bad_arguments(path):
    os.mkfifo(path.with_name("pipe"))
    assert_refused(path.with_name("pipe"), "a pipe or a device")
    assert_refused(path.parent, "is a folder")
    assert_refused(path.with_name("other.gguf"), "does not exist")
    with pytest.raises(TypeError, match="dtype must be float32, bfloat16 or float16"):
        load_gguf(path, torch.int8)
    with pytest.raises(TypeError, match="got 'bfloat16'"):
        load_gguf(path, "bfloat16")
    with pytest.raises(TypeError, match="path must be a str or a path"):
        load_gguf(3)
    with pytest.raises(ValueError, match="revision is for a hub repository"):
        load_gguf(path, revision="main")


@pytest.mark.filterwarnings("ignore:.*(no kernel here takes|have no effect)")
def test_a_header_with_random_damage_loads_or_is_refused(path):
    content, generator = path.read_bytes(), random.Random(0)
    header_bytes = min(info.offset for info in GgufFile(path).tensors.values())
    vocabulary = range(content.index(b"<s>"), content.index(b"token_embd"))
    places = [place for place in range(header_bytes) if place not in vocabulary]
    refused = 0
    for place in generator.sample(places, 150):
        damaged = bytearray(content)
        damaged[place] ^= 1 << generator.randrange(8)
        path.write_bytes(damaged)
        try:
            load_gguf(path)
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 100
