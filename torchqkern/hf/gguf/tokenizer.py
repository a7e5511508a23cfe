"""A GGUF file's vocabulary, as a transformers tokenizer.

transformers builds it. What is added here is what llama.cpp knows from the name in
`tokenizer.ggml.pre` and transformers does not.
"""

import warnings
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf import GGUF_TOKENIZER_MAPPING, convert_gguf_tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from torchqkern._gguf import GgufFile

_KINDS = ("gpt2", "llama")  # byte-level BPE and SentencePiece
_LIKE_GPT2 = ("gpt-2", "phi-2")
_DIGITS_APART = ("smollm", "refact", "starcoder")
# These take a word that is in the vocabulary whole, and start a text with BOS.
_LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral")
_SPECIAL_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# Many files name one end token, and their chat template ends a turn with another.
_ENDS_OF_TURN = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
)


def _token_id(file: GgufFile, name: str, vocabulary: int) -> int | None:
    key = f"tokenizer.ggml.{name}_token_id"
    value = file.get(key, int, None)
    if value is not None and value >= vocabulary:
        raise file.inconsistent(f"{key} is {value:,}, and it has {vocabulary:,} tokens")
    return value


def special_ids(file: GgufFile, vocabulary: int) -> dict[str, Any]:
    """The ids for a model's config. Generation stops at any of `eos_token_id`."""
    tokens = file.get("tokenizer.ggml.tokens", list, [])
    if len(tokens) > vocabulary:
        raise file.inconsistent(f"it has {len(tokens):,} tokens, and embeds {vocabulary:,}")
    ends = [_token_id(file, name, vocabulary) for name in ("eos", "eot", "eom")]
    ends += [index for index, token in enumerate(tokens) if token in _ENDS_OF_TURN]
    return {
        "bos_token_id": _token_id(file, "bos", vocabulary),
        "eos_token_id": [end for end in dict.fromkeys(ends) if end is not None] or None,
        "pad_token_id": _token_id(file, "padding", vocabulary),
    }


def _vocabulary(file: GgufFile) -> dict[str, Any]:
    """The file's keys under transformers' names, once they are seen to agree with each other."""
    kind = file.get("tokenizer.ggml.model", str)
    if kind not in _KINDS:
        raise ValueError(
            f"{file.path} has a tokenizer of the kind {kind!r:.40}; {' and '.join(_KINDS)} can be "
            "loaded"
        )
    count = len(file.get("tokenizer.ggml.tokens", list))
    needed: dict[str, type] = {"tokens": str}
    needed |= {"merges": str} if kind == "gpt2" else {"scores": float}
    if "tokenizer.ggml.token_type" in file.metadata:
        needed["token_type"] = int
    for name, item_type in needed.items():
        key = f"tokenizer.ggml.{name}"
        items = file.get(key, list)
        if not items or type(items[0]) is not item_type:
            raise file.inconsistent(f"{key} must be a list of {item_type.__name__}")
        if name != "merges" and len(items) != count:
            raise file.inconsistent(f"{key} has {len(items):,} items for {count:,} tokens")
    names = {f"tokenizer.{key}": name for key, name in GGUF_TOKENIZER_MAPPING["tokenizer"].items()}
    return {name: file.metadata[key] for key, name in names.items() if key in file.metadata}


def _set_word_splits(file: GgufFile, backend: Tokenizer, name: str | None) -> None:
    if name in _DIGITS_APART:
        digits = pre_tokenizers.Split(Regex(r"\p{N}"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    elif name in _LIKE_LLAMA3:
        backend.model.ignore_merges = True
    elif name in (None, "default"):
        warnings.warn(
            f"{file.path} does not say how its tokenizer splits words, so GPT-2's way is used; "
            "convert the model again, or load its own tokenizer",
            stacklevel=4,
        )
    elif name not in (*_LIKE_GPT2, *GGUF_PRE_TOKENIZER_SPLITS):
        raise ValueError(
            f"{file.path} splits words as {name!r:.40} does, which is not known here; load the "
            "model's own tokenizer with AutoTokenizer"
        )


def _set_space_prefix(backend: Tokenizer, prefix: bool) -> None:
    """SentencePiece, as llama.cpp runs it: a space goes before the text and after each control."""
    steps = [normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")]
    backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), None
    undo = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(undo + [decoders.Strip(" ", left=1)] * prefix)


def _strip_after_controls(backend: Tokenizer) -> None:
    """Phi-3 never sees the line ends that its chat template writes after them."""
    for token in backend.get_added_tokens_decoder().values():
        strips = token.content not in ("<unk>", "<s>", "<|endoftext|>")
        options = {"rstrip": strips, "normalized": False, "special": token.special}
        backend.add_tokens([AddedToken(token.content, **options)])


def load_tokenizer(file: GgufFile) -> PreTrainedTokenizerFast:
    vocabulary = _vocabulary(file)
    architecture = file.get("general.architecture", str)
    try:
        backend, _ = convert_gguf_tokenizer(architecture, vocabulary)
    except Exception as error:  # the tokenizers library raises nothing narrower
        reason = " ".join(str(error).split())
        raise file.inconsistent(f"its vocabulary makes no tokenizer: {reason:.200}") from error
    splits = file.get("tokenizer.ggml.pre", str, None)
    sentencepiece = vocabulary["tokenizer_type"] == "llama"
    if not sentencepiece:
        _set_word_splits(file, backend, splits)
    elif not architecture.startswith("gemma"):
        _set_space_prefix(backend, file.get("tokenizer.ggml.add_space_prefix", bool, True))
    if sentencepiece and architecture == "phi3":
        _strip_after_controls(backend)

    tokens = vocabulary["tokens"]
    ids = {name: _token_id(file, key, len(tokens)) for name, key in _SPECIAL_KEYS.items()}
    special = {f"{name}_token": tokens[index] for name, index in ids.items() if index is not None}
    usually_bos = sentencepiece or splits in _LIKE_LLAMA3
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=file.get("tokenizer.chat_template", str, None),
        clean_up_tokenization_spaces=False,
        **special,
    )
    for name, usual in [("bos", usually_bos), ("eos", False)]:
        wanted = file.get(f"tokenizer.ggml.add_{name}_token", bool, usual)
        setattr(tokenizer, f"add_{name}_token", wanted and ids[name] is not None)
    return tokenizer
