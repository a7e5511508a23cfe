"""Loading is linear in a file's tensors and tokens. Calls are counted, since times vary."""

import cProfile
import pstats
from itertools import product
from types import SimpleNamespace

from gguf_files import MERGES, TOKENS, metadata_of, small_model, tensors_of, write
from transformers.tokenization_utils_base import generate_merges

from torchqkern.hf import load_gguf, load_gguf_tokenizer
from torchqkern.hf.gguf.tokenizer.backends import _merges_by_score


def assert_linear(load, paths):
    """Each file has ten times as much as the one before. What all of them cost cancels out."""
    load(paths[0])
    counts = []
    for path in paths:
        profile = cProfile.Profile()
        profile.runcall(load, path)
        counts.append(pstats.Stats(profile).total_calls)
    assert counts[2] - counts[1] < 10.5 * (counts[1] - counts[0])


def test_ten_times_the_tensors(tmp_path):
    model, paths = small_model("mixtral"), []
    metadata, tensors = metadata_of(model), tensors_of(model)
    for layers in (1, 10, 100):
        repeated = {
            name.replace("blk.0.", f"blk.{layer}."): tensor
            for name, tensor in tensors.items()
            for layer in range(layers)
            if not name.startswith("blk.1.")
        }
        paths.append(
            write(tmp_path / str(layers), metadata | {"llama.block_count": layers}, repeated)
        )
    assert_linear(load_gguf, paths)


def test_ten_times_the_tokens(tmp_path):
    metadata, letters, paths = metadata_of(small_model()), TOKENS[-106:-6], []
    for count in (50, 500, 5000):
        merges = [f"{left} {right}" for left in letters for right in letters][:count]
        tokens = TOKENS + [merge.replace(" ", "") for merge in merges]
        keys = {"tokens": tokens, "merges": MERGES + merges, "token_type": None}
        keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        paths.append(write(tmp_path / str(count), metadata | keys, {}))
    assert_linear(load_gguf_tokenizer, paths)


def test_sentencepiece_merges_are_ranked_as_by_transformers():
    tokens = ["".join(p) for size in (1, 2, 4, 3) for p in product("ab", repeat=size)]
    scores = [-float(index * 7 % 5) for index in range(len(tokens))]  # with many ties
    ids = {token: index for index, token in enumerate(tokens)}
    by_token = {token: scores[index] for token, index in ids.items() if index != 4}
    merges = _merges_by_score(SimpleNamespace(tokens=tokens, controls={4}), scores)
    assert merges == generate_merges(ids, by_token)
