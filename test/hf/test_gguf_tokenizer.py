"""load_gguf_tokenizer."""

import json

import pytest
from gguf_files import TOKENS, metadata_of, small_model, write, write_model
from transformers import AutoTokenizer

from torchqkern.hf import load_gguf, load_gguf_tokenizer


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
    ],
)
def test_the_name_of_the_word_splitter_sets_digits_and_bos(splits, expected, tmp_path):
    assert pieces(tokenizer_of(tmp_path, pre=splits, add_bos_token=None), "12") == expected


def test_an_unnamed_word_splitter_warns(tmp_path):
    with pytest.warns(UserWarning, match="does not say how its tokenizer splits words"):
        tokenizer_of(tmp_path, pre=None)


def sentencepiece_of(tmp_path, architecture="llama", **keys):
    octets = [f"<0x{byte:02X}>" for byte in range(256)]
    words = ["ab", "▁a", "▁ab", "▁", "a", "b"]
    return tokenizer_of(
        tmp_path,
        {"general.architecture": architecture},
        model="llama",
        tokens=["<unk>", "<s>", "</s>", "<|user|>", *octets, *words],
        scores=[0.0] * 260 + [-float(rank) for rank in range(len(words))],
        token_type=[2, 3, 3, 3] + [6] * 256 + [1] * len(words),
        bos_token_id=1,
        eos_token_id=2,
        **keys,
    )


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


@pytest.mark.download
def test_a_real_vocabulary_gives_the_ids_of_its_own_tokenizer(tmp_path):
    try:
        own = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError as error:
        pytest.skip(f"the tokenizer could not be downloaded: {error}")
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
