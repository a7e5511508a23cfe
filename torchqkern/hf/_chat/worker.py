"""The process that runs chat templates: pickled requests on stdin, and lines of JSON on stdout.

It is run by its path, and imports neither torchqkern nor torch.
"""

import json
import pickle
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

_LONGEST_ERROR = 400


def _answer(render: Any, arguments: dict[str, Any], memory: int, characters: int) -> str:
    try:
        texts, spans = render(**arguments)
        if (length := sum(map(len, texts))) <= characters:
            return json.dumps({"texts": texts, "spans": spans})
        error = f"it wrote {length:,} characters, and may write {characters:,} for this chat"
    except MemoryError:
        error = f"it needs more than {memory >> 20:,} MiB of memory"
    except Exception as cause:  # a template is a program
        error = str(cause)[:_LONGEST_ERROR] or type(cause).__name__
    return json.dumps({"error": error})


def _serve() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers.utils.chat_template_utils import render_jinja_template

    def limit_memory(nbytes: int) -> None:
        with suppress(ValueError, OSError):  # the user's own limit is lower
            resource.setrlimit(resource.RLIMIT_DATA, (nbytes, most))

    usual, most = resource.getrlimit(resource.RLIMIT_DATA)
    # SIGPROF ends the process even inside one long call, such as that of 9 ** 9 ** 9.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        arguments, seconds, memory, characters = pickle.load(sys.stdin.buffer)
        limit_memory(memory)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        answer = _answer(render_jinja_template, arguments, memory, characters)
        signal.setitimer(signal.ITIMER_PROF, 0)
        limit_memory(usual)
        print(answer, file=replies, flush=True)


if __name__ == "__main__":
    _serve()
