"""A GGUF file's vocabulary, as a transformers tokenizer that gives llama.cpp's ids."""

import copy
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerFast

from torchqkern._gguf import GgufFile
from torchqkern.hf import _chat
from torchqkern.hf.gguf.tokenizer.backends import build
from torchqkern.hf.gguf.tokenizer.vocabulary import Vocabulary, special_ids

__all__ = ["load_tokenizer", "special_ids"]

_TEMPLATE = "tokenizer.chat_template"
# Jinja drops the line end after a comment, and the template's first line still begins a line.
_WRITE_BOS = "{{ bos_token }}{# the template below leaves it out #}\n"


class GgufTokenizer(PreTrainedTokenizerFast):
    def __init__(self, *args: Any, built: Any = None, **options: Any) -> None:
        """It keeps `built`, where it would copy a `tokenizer_object` through JSON."""
        if built is not None:
            self._tokenizer = built
        super().__init__(*args, **options)

    @property
    def chat_bos(self) -> str | None:
        """As in llama.cpp, a chat's ids begin with BOS if a text's do, whatever the template."""
        return self.bos_token if self.add_bos_token else None

    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' own, with the template run within limits of time and memory."""
        return _chat.apply_template(self, *args, **kwargs)

    def _with_bos(self, template: str) -> str:
        chat = [{"role": "user", "content": "a"}]
        with suppress(_chat.ChatTemplateError):
            text = self.apply_chat_template(chat, chat_template=template, tokenize=False)
            if _chat.lacks(text, self.bos_token):
                return _WRITE_BOS + template
        return template

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        """Saves a stock tokenizer that gives the same ids, so its templates write BOS."""
        stock: Any = copy.copy(self)
        stock.__class__ = PreTrainedTokenizerFast
        templates = self.chat_template
        if self.chat_bos and isinstance(templates, dict):
            stock.chat_template = {name: self._with_bos(text) for name, text in templates.items()}
        elif self.chat_bos and templates:
            stock.chat_template = self._with_bos(templates)
        return stock.save_pretrained(*args, **kwargs)


def _templates(file: GgufFile) -> str | dict[str, str] | None:
    """With several, transformers takes "tool_use" for a chat with tools, as llama.cpp does."""
    keys = {"default": _TEMPLATE, "tool_use": f"{_TEMPLATE}.tool_use"}
    found = {name: text for name, key in keys.items() if (text := file.get(key, str, None))}
    return found if "tool_use" in found else found.get("default")


def load_tokenizer(file: GgufFile) -> PreTrainedTokenizerFast:
    vocabulary = Vocabulary(file)
    return GgufTokenizer(
        built=build(vocabulary),
        chat_template=_templates(file),
        clean_up_tokenization_spaces=False,
        add_bos_token=vocabulary.adds["bos"],
        add_eos_token=vocabulary.adds["eos"],
        # None is given and saved too, or a class that reloads them would add its own defaults.
        **{f"{role}_token": token for role, token in vocabulary.roles.items()},
    )
