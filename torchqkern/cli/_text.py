"""Reads the text files that commands take."""

import io
import json
import sys
from pathlib import Path


def read_text(path: str) -> str:
    """The text of a Unicode file, or of stdin for "-", with Unix line ends.

    As in llama.cpp, the line end that closes the file is no part of the text.
    """
    data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    name = "standard input" if path == "-" else path
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{name} is not {error.encoding.upper()} text ({error.reason} at byte {error.start:,});"
            " save it as UTF-8"
        ) from error
    if "\0" in text:
        raise ValueError(f"{name} has NUL bytes: it is binary, or UTF-16 with no byte-order mark")
    return text.removesuffix("\n")
