"""Stop strings: an answer ends before the first that it holds."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream


def before(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.find(stop) for stop in stops if stop in text), default=len(text))]


class Watch:
    """Tells when an answer's tokens have spelled one."""

    def __init__(self, tokenizer: Any, stops: Sequence[str]) -> None:
        self.tokenizer, self.stops, self.tail = tokenizer.backend_tokenizer, stops, ""
        self.stream = DecodeStream([], skip_special_tokens=True)

    def ends_at(self, token: int) -> bool:
        if not self.stops:
            return False
        text = self.tail + (self.stream.step(self.tokenizer, token) or "")
        self.tail = text[-max(map(len, self.stops)) :]
        return any(stop in text for stop in self.stops)


class Trimmer:
    """Stands before a stream's queue, and holds back text that may be the start of one."""

    def __init__(self, queue: Any, stops: Sequence[str]) -> None:
        self.queue, self.stops, self.held, self.has_stopped = queue, stops, "", False

    def _send(self, kind: type[str], text: str) -> None:
        if text:
            self.queue.put_nowait(kind(text))

    def put_nowait(self, item: Any) -> None:
        """An item is an answer's text, reasoning as a subclass of str, a tool call, or the end."""
        if type(item) is not type(self.held):
            self._send(type(self.held), self.held)
            self.held = ""
        if not isinstance(item, str):
            self.queue.put_nowait(item)
        elif not self.has_stopped:
            text = self.held + item
            sure = len(before(text, self.stops))
            self.has_stopped = sure < len(text)
            if not self.has_stopped:
                starts = range(max(sure - max(map(len, self.stops)), 0), sure)
                open_ones = (i for i in starts if any(s.startswith(text[i:]) for s in self.stops))
                sure = next(open_ones, sure)
            self._send(type(item), text[:sure])
            self.held = type(item)("" if self.has_stopped else text[sure:])
