"""load_gguf_tokenizer."""

import json

import pytest
from gguf_files import MERGES, TOKENS, metadata_of, small_model, write, write_model
from hub import skip_if_unreachable
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer

from torchqkern._gguf import GgufFile
from torchqkern.hf import load_gguf, load_gguf_tokenizer
from torchqkern.hf.gguf.tokenizer import special_ids


def tokenizer_of(tmp_path, metadata=None, **keys):
    metadata = metadata or metadata_of(small_model())
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return load_gguf_tokenizer(write(tmp_path / "vocabulary.gguf", metadata, {}))


def pieces(tokenizer, text):
    return tokenizer.convert_ids_to_tokens(tokenizer(text).input_ids)


def test_merges_controls_and_the_chat_template(tmp_path):
    tokenizer = tokenizer_of(tmp_path)
    assert pieces(tokenizer, "hello t<|im_end|>") == ["<s>", "hello", "Ġt", "<|im_end|>"]
    assert tokenizer.decode(tokenizer("é , 世\n").input_ids, skip_special_tokens=True) == "é , 世\n"
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    assert chat == "user: hi<|im_end|>assistant: "


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ("smollm", ["1", "2"]),
        ("gpt-2", ["12"]),
        ("llama-bpe", ["<s>", "12"]),
        ("qwen2", ["1", "2"]),
        ("pixtral", ["<s>", "1", "2"]),
        ("lfm2", ["<s>", "12"]),
        ("falcon-h1", ["<s>", "12"]),
    ],
)
def test_the_name_of_the_word_splitter_sets_digits_and_bos(splits, expected, tmp_path):
    assert pieces(tokenizer_of(tmp_path, pre=splits, add_bos_token=None), "12") == expected


def with_tokens(tmp_path, added, kind, metadata=None, **keys):
    types = [3, 3] + [1] * (len(TOKENS) - 2) + [kind] * len(added)
    return tokenizer_of(tmp_path, metadata, tokens=TOKENS + added, token_type=types, **keys)


@pytest.mark.parametrize(
    ("splits", "expected"), [("lfm2", ["ab"]), ("falcon-h1", ["ab"]), ("dbrx", ["a", "b"])]
)
def test_some_look_a_word_up_before_merging(splits, expected, tmp_path):
    assert pieces(with_tokens(tmp_path, ["ab"], 1, pre=splits), "ab")[1:] == expected


def test_the_default_splitter_is_llama_cpps(tmp_path):
    tokenizer = with_tokens(tmp_path, ["'s"], 1, pre="default", merges=[*MERGES, "' s"])
    assert pieces(tokenizer, "'s 00120")[1:] == ["'", "s", "Ġ", "0", "0", "1", "2", "0"]


@pytest.mark.parametrize(
    ("splits", "words"),
    [
        ("falcon", "It|'|s| |`(|x|)| |123|4"),
        ("mpt", "It|'s| (|x|)| 1234"),
        ("command-r", "It|'s| |1|2"),
        ("glm4", "It|'S|(x|)\n|123|4"),
        ("qwen35", "e\u0301t| |1|2"),
        ("gpt-4o", "camel|Case's|123|4"),
        ("deepseek-llm", "It|'|s| na|ï|ve|\n|世界|1234| (|x|აბ|  "),
        ("deepseek-coder", "It|'|s| naïve|\n|1|2| (|x"),
        ("deepseek-v3", "It|'s|世界|x|123|4|.py| +=\n"),
        ("kimi-k2", "camel|Case's|世界|x|123|4"),
        ("seed-coder", "x|;|\n|1|2"),
        ("superbpe", "by the way |1|234|567"),
        ("bloom", "It's| 12|, (|x"),
    ],
)
def test_where_words_are_cut(splits, words, tmp_path):
    text, tokenizer = words.replace("|", ""), tokenizer_of(tmp_path, pre=splits)
    cut = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in cut) == words


def test_a_repeated_merge_keeps_its_first_rank(tmp_path):
    tokenizer = with_tokens(tmp_path, ["ab", "bc"], 1, merges=["a b", "b c", "a b"])
    assert pieces(tokenizer, "abc")[1:] == ["ab", "c"]


def test_a_space_before_a_bpe_text_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="prepend_scheme to 'first'"):
        tokenizer_of(tmp_path, **{"metaspace.prepend_scheme": "first"})


def test_gemma_4(tmp_path):
    merges = ["a b", "▁ ab", "\n \n", "b \n", "b a"]
    words = ["a", "b", "▁", "\n", "ab", "▁ab", "\n\n", "b\n", "</s>"]
    tokens = ["<bos>", "<turn|>", "ba", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    keys = {"model": "gemma4", "tokens": tokens, "merges": merges, "bos_token_id": 0}
    keys |= {"token_type": [3] * 3 + [6] * 256 + [1] * len(words), "add_bos_token": False}
    tokenizer = tokenizer_of(tmp_path, {"general.architecture": "gemma4"}, **keys)
    tokenizer.save_pretrained(tmp_path)
    text = "ab ab\n\nb\né<turn|> a"
    expected = ["ab", "▁ab", "\n\n", "b", "\n", "<0xC3>", "<0xA9>", "<turn|>", "▁", "a"]
    for each in (tokenizer, AutoTokenizer.from_pretrained(tmp_path)):
        assert pieces(each, text) == ["<bos>", *expected]
        assert each.decode(each.encode(text)[1:]) == text
    assert tokenizer.tokenize("ba", split_special_tokens=True) == ["b", "a"]


def test_the_frames_of_gpt_oss_are_never_skipped(tmp_path):
    frames = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
    tokenizer = with_tokens(tmp_path, [*frames, "<|return|>", "<|call|>"], 3)
    ids = tokenizer.encode("".join(frames) + "<|return|>")
    assert len(ids) == 6 and tokenizer.decode(ids, skip_special_tokens=True) == "".join(frames)


def test_ids_past_the_vocabulary_that_a_model_can_do_without(tmp_path):
    model, path = small_model(), tmp_path / "m.gguf"
    names = ("padding", "unknown", "fim_pad")
    past = {f"tokenizer.ggml.{name}_token_id": len(TOKENS) for name in names}
    write_model(path, model, metadata=metadata_of(model) | past)
    config, tokenizer = load_gguf(path).config, load_gguf_tokenizer(path)
    assert (config.pad_token_id, config.eos_token_id) == (None, [1])
    assert tokenizer.pad_token is tokenizer.unk_token is None


def test_an_infill_end_that_the_file_names_is_not_looked_for(tmp_path):
    with_tokens(tmp_path, ["[PAD]", "<mine>"], 3, fim_pad_token_id=len(TOKENS) + 1)
    found = special_ids(GgufFile(tmp_path / "vocabulary.gguf"), len(TOKENS) + 2)
    assert found["eos_token_id"] == [1, len(TOKENS) + 1]


def test_an_unnamed_word_splitter_is_the_familys_or_an_error(tmp_path):
    with pytest.raises(ValueError, match="does not say how its tokenizer splits words"):
        tokenizer_of(tmp_path, pre=None)
    qwen = tokenizer_of(tmp_path, metadata_of(small_model("qwen2")), pre=None)
    assert pieces(qwen, "12")[1:] == ["1", "2"]


def test_llama_cpps_id_for_no_token(tmp_path):
    assert tokenizer_of(tmp_path, padding_token_id=2**32 - 1).pad_token is None


def test_a_piece_of_text_with_a_role_stays_text(tmp_path):
    tokenizer = tokenizer_of(tmp_path, padding_token_id=TOKENS.index("l"))
    assert pieces(tokenizer, "hello")[1:] == ["hello"]
    assert tokenizer.decode(tokenizer.encode("l"), skip_special_tokens=True) == "l"


@pytest.mark.parametrize(
    ("added", "keys", "cause"),
    [
        (["hello"], {}, "'hello' has 2 ids"),
        (["a" * 5000], {}, "a token of 5,000 characters"),
        ([], {"merges": ["hello hello"]}, "lacks a token of the merge 'hello hello'"),
        ([], {"bos_token_id": None}, "add_bos_token is true, and it names no such token"),
    ],
)
def test_a_vocabulary_that_contradicts_itself(added, keys, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        with_tokens(tmp_path, added, 1, **keys)


def sentencepiece_of(tmp_path, architecture="llama", added=(), kind=3, **keys):
    """It names no special ids, and so has the usual three."""
    octets = [f"<0x{byte:02X}>" for byte in range(256)]
    words = ["ab", "▁a", "▁ab", "▁", "a", "b"]
    return tokenizer_of(
        tmp_path,
        {"general.architecture": architecture},
        model="llama",
        tokens=["<unk>", "<s>", "</s>", "<|user|>", *octets, *words, *added],
        scores=[0.0] * 260 + [-float(rank) for rank in range(len(words) + len(added))],
        token_type=[2, 3, 3, 3] + [6] * 256 + [1] * len(words) + [kind] * len(added),
        **keys,
    )


WHOLE = ["<\uff5cUser\uff5c>", "<\uff5cbegin▁of▁sentence\uff5c>", "<café>", "<a b>", "  ", "\n\n"]


@pytest.mark.parametrize("kind", [3, 4], ids=["control", "user"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "llama spm", "gemma2 spm", "phi3 spm"])
def test_whole_tokens_stay_verbatim_at_their_ids_and_none_is_added(family, kind, tmp_path):
    architecture, *is_sentencepiece = family.split()
    if is_sentencepiece:
        tokenizer, count = sentencepiece_of(tmp_path, architecture, WHOLE, kind), 266 + len(WHOLE)
    else:
        tokenizer, count = with_tokens(tmp_path, WHOLE, kind), len(TOKENS + WHOLE)
    tokenizer.save_pretrained(tmp_path)
    AutoConfig.for_model(architecture).save_pretrained(tmp_path)  # which can choose the class
    text = "a<|endoftext|>b<pad><mask><unk></s><bos><eos>"
    for each in (tokenizer, AutoTokenizer.from_pretrained(tmp_path)):
        assert sorted(each.get_vocab().values()) == list(range(count))
        assert each.encode(text) == tokenizer.encode(text)
        for index, token in enumerate(WHOLE, count - len(WHOLE)):
            assert each.encode(token, add_special_tokens=False) == [index]
            assert each.convert_ids_to_tokens(index) == token
    ids = tokenizer.encode("".join(WHOLE[:4]), add_special_tokens=False)
    assert tokenizer.decode(ids) == "".join(WHOLE[:4])
    assert tokenizer.decode(ids, skip_special_tokens=True) == "".join(WHOLE[:4]) * (kind == 4)


def test_controls_are_added_in_one_call(tmp_path, monkeypatch):
    calls, add = [], Tokenizer.add_tokens
    monkeypatch.setattr(Tokenizer, "add_tokens", lambda *a: calls.append(0) or add(*a))
    tokenizer = sentencepiece_of(tmp_path, "phi3", [f"<|{n}|>" for n in range(2000)])
    assert pieces(tokenizer, "<|1999|>\n") == ["<s>", "<|1999|>"] and len(calls) == 1


def test_no_text_merges_into_a_control(tmp_path):
    tokenizer = sentencepiece_of(tmp_path, added=["ba"], add_space_prefix=False)
    assert tokenizer.tokenize("ba", split_special_tokens=True) == ["b", "a"]


@pytest.mark.parametrize(("architecture", "gap"), [("phi3", []), ("llama", ["▁", "<0x0A>"])])
def test_phi_3_alone_drops_white_space_after_a_control(architecture, gap, tmp_path):
    tokenizer = sentencepiece_of(tmp_path, architecture, add_bos_token=False)
    for control in ("<|user|>", "</s>"):
        assert pieces(tokenizer, f"{control}\n") == [control, *gap]
    assert pieces(tokenizer, "<s>\n") == ["<s>", "▁", "<0x0A>"]
    assert tokenizer.decode(tokenizer("<|user|>a").input_ids, skip_special_tokens=True) == "a"


@pytest.mark.parametrize(
    ("prefix", "expected"), [(None, ["▁ab", "▁", "▁a"]), (False, ["ab", "▁", "▁a"])]
)
def test_sentencepiece(prefix, expected, tmp_path):
    tokenizer = sentencepiece_of(tmp_path, add_space_prefix=prefix)
    assert pieces(tokenizer, "ab  a\n") == ["<s>", *expected, "<0x0A>"]
    for text in ("ab é", " a"):
        assert tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True) == text


def test_generation_stops_at_the_end_of_a_turn_too(tmp_path):
    model = small_model()
    metadata = metadata_of(model) | {"tokenizer.ggml.eos_token_id": 5}
    write_model(tmp_path / "m.gguf", model, metadata=metadata)
    assert load_gguf(tmp_path / "m.gguf").generation_config.eos_token_id == [
        5,
        TOKENS.index("<|im_end|>"),
    ]


@pytest.mark.parametrize(
    ("architecture", "ends", "others"),
    [
        ("llama", ["</s>", "<eos>", "<EOT>", "<|fim_pad|>", "<|end|>"], []),
        ("llama", ["<|return|>", "<|call|>"], ["<|end|>"]),
        ("gemma2", ["<eos>"], ["</s>"]),
        ("llama", ["<turn|>", "<|tool_response>", "[e~["], ["</s>"]),
    ],
)
def test_end_tokens_are_known_by_name_whatever_their_type(architecture, ends, others, tmp_path):
    metadata = metadata_of(small_model(architecture))
    tokenizer = with_tokens(tmp_path, ends + others, 1, metadata)
    assert pieces(tokenizer, "".join(ends))[1:] == ends
    found = special_ids(GgufFile(tmp_path / "vocabulary.gguf"), len(tokenizer))["eos_token_id"]
    assert tokenizer.convert_ids_to_tokens(found) == ["<|im_end|>", *ends]


@pytest.mark.download
def test_a_real_vocabulary_gives_the_ids_of_its_own_tokenizer(tmp_path):
    with skip_if_unreachable():
        own = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens = own.convert_ids_to_tokens(range(len(own)))
    merges = json.loads(own.backend_tokenizer.to_str())["model"]["merges"]
    tokenizer = tokenizer_of(
        tmp_path,
        tokens=tokens,
        merges=[" ".join(pair) for pair in merges],
        token_type=[3 if index in own.added_tokens_decoder else 1 for index in range(len(own))],
        add_bos_token=False,
    )
    text = "<|im_start|>It's 2048,  \tnaïve 世界 🦙\n\n    return x[10]"
    assert tokenizer(text).input_ids == own(text).input_ids
