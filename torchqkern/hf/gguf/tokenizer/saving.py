"""A transformers tokenizer, as the keys of a GGUF file that give the same ids."""

import json
import re
from typing import Any

from gguf import TokenType
from tokenizers import pre_tokenizers

from torchqkern.hf.gguf.draft import Draft
from torchqkern.hf.gguf.tokenizer import load_tokenizer
from torchqkern.hf.gguf.tokenizer.backends import _cuts
from torchqkern.hf.gguf.tokenizer.words import _RULES

_PREFIX, _SPACE = "tokenizer.ggml.", "▁"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# Every rule of words.py cuts this in its own way.
_PROBE = (
    "Hello world, it's I'LL we'Ve camelCase HTTPServer x2 1 12 1234567 3.14 (a+b)=$c^2|`d`~ "
    "...!!\n\n/path\r\n  two   three\t\ttabs \n caf\xe9 \u0939\u093f\u0928\u094d\u0926\u0940 "
    "\u4f60\u597dabc\u3002\u3053\u3093\uff0c\ud55c\uae00 \u041f\u0440\u0438 \U0001f600\u2026 end"
)


def _refusal(reason: str) -> ValueError:
    return ValueError(f"GGUF cannot hold this tokenizer: {reason}")


def _rule_name(backend: Any, whole_words: bool) -> str:
    """llama.cpp has each way of cutting words built in, so the name is found by trial."""
    expected = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(_PROBE)]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    first_names = {rule: name for name, rule in reversed(_RULES.items()) if rule.byte_level}
    for rule in sorted(reversed(first_names), key=lambda rule: rule.whole_words != whole_words):
        cut = pre_tokenizers.Sequence([*_cuts(rule), to_bytes]).pre_tokenize_str(_PROBE)
        if [word for word, _ in cut] == expected:
            return first_names[rule]
    raise _refusal("it splits words in a way that llama.cpp does not know")


def _token_types(tokenizer: Any, tokens: list[str], by_bytes: bool) -> list[int]:
    types = [TokenType.NORMAL] * len(tokens)
    for index, added in tokenizer.added_tokens_decoder.items():
        if added.content.strip(_SPACE):  # merges make Gemma's runs of spaces
            is_control = added.special or re.fullmatch(r"<[|\uff5c].+[|\uff5c]>", added.content)
            types[index] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    if by_bytes:
        for index, token in enumerate(tokens):
            if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                types[index] = TokenType.BYTE
        if tokenizer.unk_token_id is not None:
            types[tokenizer.unk_token_id] = TokenType.UNKNOWN
    return list(map(int, types))


def _vocabulary(tokenizer: Any, size: int, architecture: str) -> dict[str, Any]:
    backend = tokenizer.backend_tokenizer
    model = json.loads(backend.to_str())["model"]
    if model["type"] != "BPE" or not model["merges"]:
        raise _refusal(f"it must be BPE with merges, and is {model['type']} with none")
    known = {index: token for token, index in tokenizer.get_vocab().items()}
    if max(known) >= size:
        raise ValueError(
            f"the tokenizer has the id {max(known):,}, and the model embeds {size:,} tokens; call "
            "resize_token_embeddings, or give the model's own tokenizer"
        )
    tokens = [known.get(index, f"[PAD{index}]") for index in range(size)]
    types = _token_types(tokenizer, tokens, model["byte_fallback"])
    types = [kind if n in known else int(TokenType.UNUSED) for n, kind in enumerate(types)]
    keys, merges = {"tokens": tokens, "token_type": types}, [" ".join(x) for x in model["merges"]]
    if not model["byte_fallback"]:
        name = _rule_name(backend, model["ignore_merges"])
        return {"model": "gpt2", "pre": name, "merges": merges} | keys
    prefix = {"add_space_prefix": tokenizer.tokenize("a")[0].startswith(_SPACE)}
    if architecture == "gemma4":
        return {"model": "gemma4", "merges": merges} | keys | prefix
    # SentencePiece joins the pair that makes the best token, as BPE does that of the first merge.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores} | keys | prefix


def settings_keys(tokenizer: Any) -> dict[str, Any]:
    """What can change without a change of vocabulary. None stands for a key that must go."""
    keys = {
        f"{_PREFIX}{name}_token_id": getattr(tokenizer, f"{role}_token_id")
        for role, name in _ROLES.items()
    }
    bare, whole = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    keys[f"{_PREFIX}add_bos_token"] = whole != bare and whole[0] == tokenizer.bos_token_id
    keys[f"{_PREFIX}add_eos_token"] = whole != bare and whole[-1] == tokenizer.eos_token_id
    templates = tokenizer.chat_template
    templates = dict(templates) if isinstance(templates, dict) else {"default": templates}
    keys["tokenizer.chat_template"] = templates.pop("default", None)
    keys["tokenizer.chat_templates"] = list(templates) or None
    return keys | {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}


def tokenizer_keys(tokenizer: Any, size: int, architecture: str, ends: list[int]) -> dict[str, Any]:
    """For a model that embeds `size` tokens, and stops at any of `ends`."""
    keys = {_PREFIX + key: x for key, x in _vocabulary(tokenizer, size, architecture).items()}
    keys |= {key: value for key, value in settings_keys(tokenizer).items() if value is not None}
    others = [end for end in ends if end != tokenizer.eos_token_id and end < size]
    keys |= {f"{_PREFIX}{x}_token_id": end for x, end in zip(("eot", "eom"), others, strict=False)}
    reloaded = load_tokenizer(Draft(keys | {"general.architecture": architecture}, {}))
    if reloaded.encode(_PROBE) != tokenizer.encode(_PROBE):
        raise _refusal("it changes a text, or adds tokens to it, in a way that llama.cpp does not")
    return keys
