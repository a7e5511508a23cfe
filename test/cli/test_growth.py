"""Work and memory grow with what a command uses. These count; they do not time."""

import io
import json
import random
import sys

import pytest
from gguf_files import TOKENS
from tokenizers import Regex, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from torchqkern.cli import _scores, _text, compare
from torchqkern.cli._stream import Streamer

LINE = "hello, line 12 of the café's text\n"


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that is given to a tokenizer."""
    lengths, encode = [], PreTrainedTokenizerFast._encode_plus

    def watching(tokenizer, text, *args, **options):
        lengths.append(len(text))
        return encode(tokenizer, text, *args, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "_encode_plus", watching)
    return lengths


def test_a_few_chunks_read_and_tokenize_little(run, files, tokenized, monkeypatch):
    text = io.BytesIO(LINE.encode() * 30_000)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(text))
    run("perplexity -c 32 --chunks 1 -f - -m", files.gguf)
    assert text.tell() <= 2 * _text.BLOCK and 0 < sum(tokenized) <= 2 * _text.BLOCK


@pytest.mark.parametrize("mode", ["", "-no-cnv"])
def test_a_huge_prompt_is_refused_by_its_start(mode, run, files, tokenized, tmp_path):
    (tmp_path / "text").write_text(LINE * 30_000, "utf-8")
    run.refuses("allows 512", "generate", mode, "-m", files.gguf, "-f", tmp_path / "text")
    assert 0 < sum(tokenized) <= 4 * _text.BLOCK


@pytest.mark.parametrize("pattern", [r"\d{1,3}| ?\D\w*", r"\A"], ids=["words", "no words"])
def test_a_text_in_parts_has_the_ids_of_the_whole(pattern, files, tokenized, monkeypatch):
    monkeypatch.setattr(_text, "_REACH", 32)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=files.tokenizer.backend_tokenizer)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=pattern == r"\A", use_regex=False),
        ]
    )
    words = ["hello", " t", "l", "12", "\n", "世", "🦙", "<s>", "l" * 151, "12" * 80]
    text = "".join(random.Random(0).choices(words, [9] * 8 + [1, 1], k=3000))
    blocks = (text[start : start + 37] for start in range(0, len(text), 37))
    ids = list(_text.token_ids(tokenizer, blocks))
    assert max(tokenized) < len(text) / 5 and sum(tokenized) < 5 * len(text)
    assert ids == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_block_may_end_anywhere(encoding, tmp_path, monkeypatch):
    path, text = tmp_path / "text", "ab\n\n世🦙\né\n"
    path.write_bytes((text + "\n").replace("\n", "\r\n").encode(encoding))
    for size in range(4, 12):
        monkeypatch.setattr(_text, "BLOCK", size)
        assert _text.read_text(str(path)) == text
    path.write_bytes(b"a" * 21 + b"\xe9!")
    with pytest.raises(ValueError, match="at byte 21"):
        _text.read_text(str(path))


def test_scores_are_summed_once(run, files, monkeypatch):
    reads, read = [], _scores.Scores.__getitem__
    monkeypatch.setattr(_scores.Scores, "__getitem__", lambda *a: reads.append(0) or read(*a))
    assert "chunks: 20 " in run("perplexity -c 4 --chunks 20 -m", files.gguf, "-f", files.text).out
    assert len(reads) == 2


@pytest.mark.parametrize("token", ["hello", "<s>", "ä"])  # a word, nothing, and a lone lead byte
def test_a_long_line_is_not_decoded_again_for_each_token(token, files, capsys, monkeypatch):
    counts, decode, ids = [], files.tokenizer.decode, [TOKENS.index(token)] * 600
    counting = lambda ids, **options: counts.append(len(ids)) or decode(ids, **options)  # noqa: E731
    streamer = Streamer(files.tokenizer)
    monkeypatch.setitem(vars(files.tokenizer), "decode", counting)
    for each in ids:
        streamer.put(each)
    streamer.end()
    assert capsys.readouterr().out == decode(ids, skip_special_tokens=True) + "\n"
    assert max(counts) <= 128


@pytest.mark.parametrize("step", [0, 1], ids=["one test", "different tests"])
def test_compare_looks_at_each_row_a_few_times(step, run, tmp_path, monkeypatch):
    calls, name = [], compare.test_name
    monkeypatch.setattr(compare, "test_name", lambda row: calls.append(0) or name(row))
    rows = [
        {"n_prompt": 1 + n * step, "n_gen": 0, "avg_ts": n + 1, "stddev_ts": 0} for n in range(300)
    ]
    rows[0]["model_filename"] = "a" * 4000 * step
    (tmp_path / "a.json").write_text(json.dumps(rows))
    out = run("bench compare", tmp_path / "a.json", tmp_path / "a.json").out
    assert out.count("x |") == out.count("1.00x") == 300
    assert len(calls) <= 3 * 300 and len(out) < 300 * 250
