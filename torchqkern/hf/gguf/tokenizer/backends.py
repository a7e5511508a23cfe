"""A vocabulary as a pipeline of the `tokenizers` library: BPE, or SentencePiece.

transformers' own conversion goes through tokenizer classes that bring default tokens of their own,
and respells control tokens. Here every token keeps the file's spelling and id, and none is added.
"""

import re
from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from torchqkern.hf.gguf.tokenizer.vocabulary import Vocabulary
from torchqkern.hf.gguf.tokenizer.words import WordRule

_SPACE = "▁"


def _exactly(tokens: list[str]) -> str:
    return rf"\A(?:{'|'.join(map(re.escape, tokens))})\z"


def _merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    listed = dict.fromkeys(vocabulary.items("merges", str))  # a repeat has the first's rank
    return [merge.partition(" ")[::2] for merge in listed]


def _bpe(
    vocabulary: Vocabulary, ids: dict[str, int], merges: list[tuple[str, str]], **options: Any
) -> Tokenizer:
    """The library looks up the tokens of each merge, so they are looked up here only if it fails.

    It would panic at a merge that is longer than every token.
    """
    longest = max(map(len, map(str.encode, ids)))
    failure: Exception | None = None
    if max(map(len, map(str.encode, map("".join, merges))), default=0) <= longest:
        try:
            return Tokenizer(models.BPE(ids, merges, **options))
        except Exception as error:  # it has no class of its own
            failure = error
    for left, right in merges:
        if not ids.keys() >= {left, right, left + right}:
            merge = f"{left} {right}".removesuffix(" ")
            raise vocabulary.file.inconsistent(
                f"its vocabulary makes no tokenizer: it lacks a token of the merge {merge!r:.60}"
            )
    assert failure is not None
    raise failure


def _cuts(words: WordRule) -> list[pre_tokenizers.PreTokenizer]:
    return [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in words.patterns]


def _byte_level(
    vocabulary: Vocabulary, ids: dict[str, int], whole: list[str], words: WordRule
) -> Tokenizer:
    backend = _bpe(vocabulary, ids, _merges(vocabulary), ignore_merges=words.whole_words)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*_cuts(words), to_bytes])
    # ByteLevel reads any token as bytes if it can, as it can the "é" of a user's "<café>".
    letters = bytes_to_unicode()
    alphabet = set(letters.values())
    respell = [
        decoders.Replace(Regex(_exactly([token])), "".join(map(letters.get, token.encode())))
        for token in sorted(whole, key=len, reverse=True)  # it grows, so none is respelled twice
        if len(token) > 1 and not token.isascii() and set(token) <= alphabet
    ]
    backend.decoder = decoders.Sequence([*respell, decoders.ByteLevel()])
    return backend


def _merges_by_score(vocabulary: Vocabulary, scores: list[float]) -> list[tuple[str, str]]:
    """Each way to cut a token into two others, ranked as transformers' generate_merges does.

    That sorts Python tuples, once for each token and then all of them, which is much slower.
    """
    known, merges = set(vocabulary.tokens), []
    keys: list[float] = []
    for index, token in enumerate(vocabulary.tokens):
        if index in vocabulary.controls:  # no text may merge into one
            continue
        for cut in range(1, len(token)):
            if (left := token[:cut]) in known and (right := token[cut:]) in known:
                merges.append((left, right))
                keys += len(right), cut, scores[index]
    order = np.lexsort(-np.array(keys, dtype=np.float64).reshape(-1, 3).T)
    return [merges[place] for place in order.tolist()]


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int], whole: list[str]) -> Tokenizer:
    """As llama.cpp runs it: a space goes before the text, and after each whole token."""
    scores = vocabulary.items("scores", float, int, count=len(ids))
    usual = not vocabulary.architecture.startswith("gemma")
    prefix = vocabulary.file.get("tokenizer.ggml.add_space_prefix", bool, usual)
    return _of_characters(vocabulary, ids, whole, _merges_by_score(vocabulary, scores), prefix)


def _character_level(
    vocabulary: Vocabulary, ids: dict[str, int], whole: list[str], words: WordRule
) -> Tokenizer:
    """Gemma 4's: SentencePiece's spelling, with a list of merges in place of scores."""
    controls = {vocabulary.tokens[index] for index in vocabulary.controls}
    merges = [merge for merge in _merges(vocabulary) if "".join(merge) not in controls]
    backend = _of_characters(vocabulary, ids, whole, merges, prefix=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence(_cuts(words))
    return backend


def _of_characters(
    vocabulary: Vocabulary,
    ids: dict[str, int],
    whole: list[str],
    merges: list[tuple[str, str]],
    prefix: bool,
) -> Tokenizer:
    """A space is spelled as U+2581, and a character with no token as its bytes, such as <0xE2>."""
    options = {"unk_token": vocabulary.roles["unk"], "fuse_unk": True, "byte_fallback": True}
    backend = _bpe(vocabulary, ids, merges, **options)
    steps = [normalizers.Prepend(_SPACE)] * prefix + [normalizers.Replace(" ", _SPACE)]
    backend.normalizer = normalizers.Sequence(steps)
    space: str | Regex = _SPACE
    if verbatim := [token for token in whole if _SPACE in token]:
        # \G ties each match to the last, so a token that is refused at its start has none.
        space = Regex(rf"\G(?!{_exactly(verbatim)})[^{_SPACE}]*\K{_SPACE}")
    undo = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(undo + [decoders.Strip(" ", left=1)] * prefix)
    return backend


def _is_phi3(vocabulary: Vocabulary) -> bool:
    """Some are converted as llama, and llama.cpp knows those by their name."""
    name = vocabulary.file.get("general.name", str, "").lower()
    return vocabulary.words is None and bool(
        vocabulary.architecture == "phi3" or re.search("phi-?3", name)
    )


def build(vocabulary: Vocabulary) -> Tokenizer:
    ids = {token: index for index, token in enumerate(vocabulary.tokens)}
    whole = [vocabulary.tokens[index] for index in sorted(vocabulary.controls | vocabulary.users)]
    if vocabulary.words is None:
        backend = _sentencepiece(vocabulary, ids, whole)
    else:
        make = _byte_level if vocabulary.words.byte_level else _character_level
        backend = make(vocabulary, ids, whole, vocabulary.words)
    # Phi-3 never sees the line ends that its chat template writes after its controls.
    strips = set(whole) - {"<unk>", "<s>", "<|endoftext|>"} if _is_phi3(vocabulary) else set()
    backend.add_tokens(  # in one call, since each rebuilds the matcher of all
        [
            AddedToken(
                t, rstrip=t in strips, normalized=False, special=ids[t] in vocabulary.controls
            )
            for t in whole
        ]
    )
    return backend
