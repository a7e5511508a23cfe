"""How a BPE vocabulary cuts a text into words, by the name in `tokenizer.ggml.pre`.

The names, and which models share a rule, are those of llama.cpp's llama-vocab.cpp.
"""

from dataclasses import dataclass

from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from torchqkern._gguf import GgufFile


@dataclass(frozen=True)
class WordRule:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary is taken without merging
    adds_bos: bool = False  # unless the file says otherwise
    byte_level: bool = True  # or else tokens are spelled as SentencePiece spells them


_LLAMA3, _TEKKEN, _QWEN2, _QWEN35, _GPT4O = (
    GGUF_PRE_TOKENIZER_SPLITS[name] for name in ("llama3", "tekken", "qwen2", "qwen35", "gpt-4o")
)
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LINES = r"[^\n]+|\n+"
_BLOOM = r" ?[^()\s|.,!?\x{2026}\x{3002}\x{ff0c}\x{3001}\x{964}\x{6d4}\x{60c}]+"

_DEEPSEEK_ASIAN = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+"
_DEEPSEEK_2 = (
    r"[\r\n]",
    # Letters that have a case, but for the ranges that its own list leaves out.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c6}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2f}"
    r"\x{a78f}-\x{ab6f}\x{10570}-\x{105ff}\x{10d00}-\x{10dff}\x{16e40}-\x{1dfff}]]+",
    r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
    r"\s+$",
    _DEEPSEEK_ASIAN,
    r"\p{N}+",
)
_DEEPSEEK_3 = (
    r"\p{N}{1,3}",
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _BLANKS,
)

_UPPER, _LOWER = (
    rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_KIMI = "|".join(
    [
        r"\p{Han}+",
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_CONTRACTION}?",
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_CONTRACTION}?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*",
        _BLANKS,
    ]
)
_SEED = _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|" + _BLANKS

GEMMA4 = WordRule((_LINES,), adds_bos=True, byte_level=False)
_RULES = {
    name: rule
    for names, rule in {
        "default": WordRule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "falcon": WordRule((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4": WordRule((_GPT2,)),
        "gigachat a.x-4.0 mellum": WordRule((_GPT2,)),
        "smollm refact starcoder command-r codeshell exaone minerva-7b mellum2": WordRule(
            (r"\p{N}", _GPT2)
        ),
        "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": WordRule(
            (_LLAMA3,), whole_words=True, adds_bos=True
        ),
        "dbrx smaug-bpe chatglm-bpe": WordRule((_LLAMA3,)),
        "glm4 glm5": WordRule((_LLAMA3,), whole_words=True),
        "tekken pixtral": WordRule((_TEKKEN,), whole_words=True, adds_bos=True),
        "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez": WordRule((_QWEN2,)),
        "stablelm2 hunyuan solar-open grok-2": WordRule((_QWEN2,)),
        "qwen35": WordRule((_QWEN35,)),
        "gpt-4o llama4 kanana2 talkie minimax-m2": WordRule((_GPT4O,)),
        "deepseek-llm": WordRule(_DEEPSEEK_2),
        "deepseek-coder": WordRule(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, r"\p{N}")
        ),
        "deepseek-v3 hunyuan-dense joyai-llm": WordRule(_DEEPSEEK_3),
        "kimi-k2": WordRule((_KIMI,)),
        "seed-coder": WordRule((_SEED,)),
        "superbpe": WordRule((r"\p{N}+", r"(?=(?:[0-9]{3})+(?![0-9]))")),
        "bloom poro-chat gpt3-finnish": WordRule((_BLOOM,)),
        "viking": WordRule((_BLOOM, r"\p{N}")),
        "gemma4": GEMMA4,
    }.items()
    for name in names.split()
}


def _unnamed(file: GgufFile, tokens: list[str]) -> str | None:
    """Files from before April 2024 name no rule. These two families are known without one."""
    if file.get("general.architecture", str).startswith("qwen2"):
        return "qwen2"
    return "llama-bpe" if tokens[128_000:128_001] == ["<|begin_of_text|>"] else None


def word_rule(file: GgufFile, tokens: list[str]) -> WordRule:
    advice = "load the model's own tokenizer with AutoTokenizer"
    if (
        scheme := file.get(key := "tokenizer.ggml.metaspace.prepend_scheme", str, "never")
    ) != "never":
        raise file.unsupported(f"it sets {key} to {scheme!r:.40}; {advice}")
    if file.get("tokenizer.ggml.model", str) == "gemma4":
        return GEMMA4
    name = file.get("tokenizer.ggml.pre", str, None) or _unnamed(file, tokens)
    if name is None:
        raise ValueError(
            f"{file.path} does not say how its tokenizer splits words (tokenizer.ggml.pre); "
            f"convert the model again, or {advice}"
        )
    if name not in _RULES:
        raise ValueError(
            f"{file.path} splits words as {name!r:.40} does, which is not known here; {advice}"
        )
    return _RULES[name]
