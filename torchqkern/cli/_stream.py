"""Prints an answer as its tokens come."""

import sys
from typing import Any

from torchqkern.cli._console import plain

_LONGEST_WAIT = 64  # tokens, for the rest of a character


class Streamer:
    """Decodes new tokens with only those printed last, where TextStreamer takes the whole line."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.printed: list[int] = []  # they decide whether the next token starts with a space
        self.waiting: list[int] = []

    def _new_text(self) -> str:
        before, text = (
            self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (self.printed, self.printed + self.waiting)
        )
        return text[len(before) :]

    def _print(self, text: str) -> None:
        if sys.stdout.isatty():
            text = plain(text.replace("\r", ""))
        print(text, end="", flush=True)

    def put(self, token: int) -> None:
        self.waiting.append(token)
        text = self._new_text()
        if (text and not text.endswith("\ufffd")) or len(self.waiting) == _LONGEST_WAIT:
            self._print(text)
            self.printed, self.waiting = self.waiting if text else self.printed, []

    def end(self) -> None:
        self._print(self._new_text() + "\n")
