"""How a byte-level vocabulary cuts a text into words, by the name in `tokenizer.ggml.pre`."""

from dataclasses import dataclass

from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from torchqkern._gguf import GgufFile


@dataclass(frozen=True)
class WordRule:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary is taken without merging
    adds_bos: bool = False  # unless the file says otherwise


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3, _TEKKEN, _QWEN2, _QWEN35, _GPT4O = (
    (GGUF_PRE_TOKENIZER_SPLITS[name],) for name in ("llama3", "tekken", "qwen2", "qwen35", "gpt-4o")
)
_RULES = {
    name: rule
    for names, rule in {
        "default": WordRule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2 phi-2": WordRule((_GPT2,)),
        "smollm refact starcoder": WordRule((r"\p{N}", _GPT2)),
        "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": WordRule(
            _LLAMA3, whole_words=True, adds_bos=True
        ),
        "dbrx smaug-bpe": WordRule(_LLAMA3),
        "tekken pixtral": WordRule(_TEKKEN, whole_words=True, adds_bos=True),
        "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez": WordRule(_QWEN2),
        "qwen35": WordRule(_QWEN35),
        "gpt-4o llama4 kanana2 talkie minimax-m2": WordRule(_GPT4O),
    }.items()
    for name in names.split()
}


def _unnamed(file: GgufFile, tokens: list[str]) -> str | None:
    """Files from before April 2024 name no rule. These two families are known without one."""
    if file.get("general.architecture", str).startswith("qwen2"):
        return "qwen2"
    return "llama-bpe" if tokens[128_000:128_001] == ["<|begin_of_text|>"] else None


def word_rule(file: GgufFile, tokens: list[str]) -> WordRule:
    name = file.get("tokenizer.ggml.pre", str, None) or _unnamed(file, tokens)
    advice = "load the model's own tokenizer with AutoTokenizer"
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
