"""Applies a chat template within limits of time, memory and length.

A template is a program that comes with a model. Jinja's sandbox keeps it from files, but not from
looping or allocating without end, and one filter or operator can do either, even as it compiles. So
transformers' renderer runs in a second process, which the kernel holds to the limits. That process
starts at the first chat, and serves all later ones.
"""

import atexit
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from inspect import isroutine, signature
from pathlib import Path
from types import FunctionType
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _plain_template_data, get_json_schema

# Each limit is a fixed part, and a part for each character of the chat.
_SECONDS = (2.0, 1e-5)
_MEMORY = (512 << 20, 64)
_CHARACTERS = (1 << 18, 16)
_LONGEST_TEMPLATE = 1 << 20

_STOCK: Any = PreTrainedTokenizerBase.apply_chat_template
_RENDERER = "render_jinja_template"
_RUN = """import sys
sys.path[:] = sys.argv[2:]
import runpy
runpy.run_path(sys.argv[1], run_name="__main__")"""


class ChatTemplateError(TemplateError, ValueError):
    """Its text is one line, with no control character."""

    def __init__(self, message: str) -> None:
        line = " ".join(message.split())
        super().__init__("".join(c if c.isprintable() else repr(c)[1:-1] for c in line))


def _failure(cause: str) -> ChatTemplateError:
    return ChatTemplateError(f"the chat template failed: {cause}")


class _Worker:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A forked child must not share its parent's pipes."""
        self.lock = threading.Lock()
        self.process: Any = None

    def stop(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            with suppress(BrokenPipeError), process:
                process.kill()

    def _start(self) -> None:
        self.stop()
        self.process = subprocess.Popen(
            [sys.executable, "-c", _RUN, Path(__file__).with_name("worker.py"), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each would count as memory
            start_new_session=True,  # Ctrl-C is for this process to handle
        )

    def ask(self, arguments: dict[str, Any], size: int) -> dict[str, Any]:
        limits = [fixed + each * size for fixed, each in (_SECONDS, _MEMORY, _CHARACTERS)]
        with self.lock:
            if self.process is None or self.process.poll() is not None:
                self._start()
            try:
                with suppress(BrokenPipeError):
                    pickle.dump((arguments, *limits), self.process.stdin)
                    self.process.stdin.flush()
                if (line := self.process.stdout.readline()).endswith(b"\n"):
                    return json.loads(line)
                status = self.process.wait()
            except BaseException:  # or the next request would get this one's answer
                self.stop()
                raise
        if status == -signal.SIGPROF:
            return {"error": f"it ran for more than {limits[0]:.0f} seconds"}
        return {"error": f"the process that runs it, {sys.executable}, ended with status {status}"}


_worker = _Worker()
atexit.register(_worker.stop)
os.register_at_fork(  # between chats, or the child would close pipes that a lost thread has locked
    before=lambda: _worker.lock.acquire(),
    after_in_parent=lambda: _worker.lock.release(),
    after_in_child=_worker.forget,
)


def lacks(text: str, bos: str) -> bool:
    return not text.lstrip().startswith(bos)


def _render_one(arguments: dict[str, Any]) -> tuple[str, list[Any]]:
    # What comes from the model's files, a template and special tokens, raises no limit.
    given = [v for k, v in arguments.items() if not k.endswith(("_template", "_token", "_tokens"))]
    answer = _worker.ask(arguments, len(json.dumps(given, ensure_ascii=False, skipkeys=True)))
    if "error" in answer:
        raise _failure(answer["error"])
    return answer["texts"][0], answer["spans"]


def _render(arguments: dict[str, Any], bos: str | None) -> tuple[list[str], list[Any]]:
    """The text of each chat, and the spans of it that its assistant wrote."""
    if tools := arguments["tools"]:
        arguments["tools"] = [get_json_schema(t) if isroutine(t) else t for t in tools]
    arguments = _plain_template_data(arguments)
    texts, spans = [], []
    for chat in arguments.pop("conversations"):  # each has limits of its own
        text, written = _render_one(arguments | {"conversations": [chat]})
        start = bos if bos and lacks(text, bos) else ""
        texts.append(start + text)
        spans += [[(begin + len(start), end + len(start)) for begin, end in w] for w in written]
    return texts, spans


def apply_template(tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """transformers' `apply_chat_template`. Ids begin with the tokenizer's `chat_bos`, if any.

    That method has no hook for its renderer, so a copy of it runs, which finds ours by that name.
    """
    if _RENDERER not in _STOCK.__code__.co_names:
        raise ImportError("this transformers renders chats in an unknown way; update torchqkern")
    given = signature(_STOCK).bind(tokenizer, *args, **kwargs).arguments
    template = tokenizer.get_chat_template(given.get("chat_template"), given.get("tools"))
    if len(template) > _LONGEST_TEMPLATE:
        raise _failure(f"it has {len(template):,} characters, and may have {_LONGEST_TEMPLATE:,}")
    bos = getattr(tokenizer, "chat_bos", None) if given.get("tokenize", True) else None
    names = _STOCK.__globals__ | {_RENDERER: lambda **arguments: _render(arguments, bos)}
    method = FunctionType(_STOCK.__code__, names, None, _STOCK.__defaults__, _STOCK.__closure__)
    return method(tokenizer, *args, **kwargs)
