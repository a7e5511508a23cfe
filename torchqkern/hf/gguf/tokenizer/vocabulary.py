"""The tokens of a GGUF file and the part that each plays, as in llama.cpp's llama-vocab.cpp."""

import re
from collections import Counter
from typing import Any

from gguf import TokenType

from torchqkern._gguf import GgufFile
from torchqkern.hf.gguf.tokenizer.words import GEMMA4, word_rule

_KINDS = ("gpt2", "llama", "gemma4")  # byte-level BPE, SentencePiece, and BPE over characters
LONGEST_TOKEN = 4096  # characters; finding a token's merges is quadratic in them
_ROLE_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_NO_TOKEN = 2**32 - 1  # the -1 that llama.cpp writes for a token that a model lacks
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_DISPENSABLE = ("padding", "unknown", "fim_pad", "fim_rep", "fim_sep")
# Many files name one end token, and their model ends a turn or an infill with another.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "</s>"),
    *("<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<EOT>", "_<EOT>"),
    *("[EOT]", "[EOS]", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    *("<\uff5cend▁of▁sentence\uff5c>", "<turn|>", "<|tool_response>", "[e~[", "<|ifm|im_end|>"),
}
# These end an infill, unless the file gives that part to another token.
_INFILL_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
# gpt-oss frames its reasoning and its answer with these, so decoding must never skip them.
_FRAMES = {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"}


def _token_id(file: GgufFile, name: str, count: int) -> int | None:
    key = f"tokenizer.ggml.{name}_token_id"
    value = file.get(key, int, None)
    if value == _NO_TOKEN or (value is not None and value >= count and name in _DISPENSABLE):
        value = None
    if value is None and file.get("tokenizer.ggml.model", str, None) == "llama":
        usual = _SENTENCEPIECE_IDS.get(name, count)
        return usual if usual < count else None
    if value is not None and value >= count:
        raise file.inconsistent(f"{key} is {value:,}, and it has {count:,} tokens")
    return value


def _ends_by_name(file: GgufFile, tokens: list[str]) -> list[int]:
    names = _ENDS.union(
        *(
            known
            for part, known in _INFILL_ENDS.items()
            if _token_id(file, part, len(tokens)) is None
        )
    )
    ends = {token: index for index, token in enumerate(tokens) if token in names}
    if {"<|return|>", "<|call|>"} <= ends.keys() or {"<|calls|>", "<|flush|>"} <= ends.keys():
        ends.pop("<|end|>", None)  # it ends one message of an answer
    if file.get("general.architecture", str).startswith("gemma") or "<|tool_response>" in ends:
        ends.pop("</s>", None)  # it is the HTML tag
    return list(ends.values())


def special_ids(file: GgufFile, vocabulary: int) -> dict[str, Any]:
    """The ids for a model's config. Generation stops at any of `eos_token_id`."""
    tokens = file.get("tokenizer.ggml.tokens", list, [])
    if len(tokens) > vocabulary:
        raise file.inconsistent(f"it has {len(tokens):,} tokens, and embeds {vocabulary:,}")
    ends = [_token_id(file, name, vocabulary) for name in _END_KEYS] + _ends_by_name(file, tokens)
    return {
        "bos_token_id": _token_id(file, "bos", vocabulary),
        "eos_token_id": [end for end in dict.fromkeys(ends) if end is not None] or None,
        "pad_token_id": _token_id(file, "padding", vocabulary),
    }


class Vocabulary:
    """A file's tokenizer keys, once they are seen to agree with each other.

    `controls` and `users` are the ids of the tokens that are matched whole, as the file spells
    them. `roles` gives the token of "bos", "eos", "unk" and "pad", or None.
    """

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.architecture: str = file.get("general.architecture", str)
        kind = file.get("tokenizer.ggml.model", str)
        if kind not in _KINDS:
            raise ValueError(
                f"{file.path} has a tokenizer of the kind {kind!r:.40}; {', '.join(_KINDS)} can "
                "be loaded"
            )
        self.tokens = self._tokens()
        self.words = None if kind == "llama" else word_rule(file, self.tokens)
        self.controls, self.users = self._whole_tokens()
        self.roles: dict[str, str | None] = {}
        self.adds: dict[str, bool] = {}
        for role, key in _ROLE_KEYS.items():
            self._assign(role, _token_id(file, key, len(self.tokens)))

    def items(self, name: str, *kinds: type, count: int | None = None) -> list[Any]:
        key = f"tokenizer.ggml.{name}"
        items = self.file.get(key, list)
        if not items or type(items[0]) not in kinds:
            raise self.file.inconsistent(f"{key} must be a list of {kinds[0].__name__}")
        if count is not None and len(items) != count:
            raise self.file.inconsistent(f"{key} has {len(items):,} items for {count:,} tokens")
        return items

    def _tokens(self) -> list[str]:
        tokens = [token or f"[EMPTY_{n}]" for n, token in enumerate(self.items("tokens", str))]
        token, count = Counter(tokens).most_common(1)[0]
        if count > 1:
            raise self.file.inconsistent(f"the token {token!r:.40} has {count:,} ids")
        if len(token := max(tokens, key=len)) > LONGEST_TOKEN:
            raise ValueError(
                f"{self.file.path} has a token of {len(token):,} characters, and at most "
                f"{LONGEST_TOKEN:,} are read"
            )
        return tokens

    def _whole_tokens(self) -> tuple[set[int], set[int]]:
        """Converters often give an end token the type of an ordinary one."""
        types = []
        if "tokenizer.ggml.token_type" in self.file.metadata:
            types = self.items("token_type", int, count=len(self.tokens))
        ends = set(_ends_by_name(self.file, self.tokens))
        frames = {n for n, token in enumerate(self.tokens) if token in _FRAMES} - ends
        controls = {n for n, t in enumerate(types) if t in (TokenType.CONTROL, TokenType.UNKNOWN)}
        users = {n for n, t in enumerate(types) if t == TokenType.USER_DEFINED}
        return (controls | ends) - frames, users | frames

    def _assign(self, role: str, index: int | None) -> None:
        """transformers makes a control of any token with a role.

        So a piece of text, such as the "!" at a padding id of 0, gets none unless it must.
        """
        if role in ("bos", "eos"):
            key = f"tokenizer.ggml.add_{role}_token"
            usual = role == "bos" and (self.words is None or self.words.adds_bos)
            self.adds[role] = self.file.get(key, bool, usual and index is not None)
            if role == "bos" and self.words is GEMMA4 and index is not None:
                self.adds[role] = True  # its first files say false, and the model needs it
            if self.adds[role] and index is None:
                raise self.file.inconsistent(f"{key} is true, and it names no such token")
        self.roles[role] = None
        if index is None:
            return
        is_marker = index in self.controls or re.fullmatch(r"<.+>|\[.+\]", self.tokens[index])
        if is_marker or self.adds.get(role):
            self.roles[role] = self.tokens[index]
            self.controls.add(index)
