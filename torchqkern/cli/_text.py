"""Reads the text files that commands take, and tokenizes a text of any length."""

import argparse
import codecs
import io
import json
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

BLOCK = 1 << 16  # bytes of a file, or characters of a text
_REACH = 2048  # characters; a token does not depend on text that is further away
_SAME_TOKENS = 8


def _decoded(file: IO[bytes], name: str) -> Iterator[str]:
    data, position = file.read(BLOCK), 0
    unicode = codecs.getincrementaldecoder(json.detect_encoding(data))()
    decoder = io.IncrementalNewlineDecoder(unicode, translate=True)
    while data:
        position, is_last = position + len(data), len(data) < BLOCK
        following = b"" if is_last else file.read(BLOCK)
        try:
            text = decoder.decode(data, final=not following)
        except UnicodeDecodeError as error:
            place = position - len(error.object) + error.start
            raise ValueError(
                f"{name} is not {error.encoding.upper()} text ({error.reason} at byte {place:,}); "
                "save it as UTF-8"
            ) from error
        if "\0" in text:
            raise ValueError(
                f"{name} has NUL bytes: it is binary, or UTF-16 with no byte-order mark"
            )
        yield text
        data = following


def read_blocks(path: str) -> Iterator[str]:
    """The text of a Unicode file, or of stdin for "-", in parts, with Unix line ends.

    As in llama.cpp, the line end that closes the file is no part of the text.
    """
    with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).expanduser().open("rb") as f:
        held = ""
        for block in _decoded(f, "standard input" if path == "-" else path):
            block = held + block
            held = "\n" * block.endswith("\n")
            yield block.removesuffix("\n")


def read_text(path: str) -> str:
    return "".join(read_blocks(path))


def token_ids(tokenizer: Any, blocks: Iterable[str], **options: Any) -> Iterator[int]:
    """The ids of the whole text, which a tokenizer would need over 100 bytes a character for.

    Tokens far enough from the end of what has been read are final. The text before them is dropped
    once the rest, tokenized alone, is seen to end in the same tokens.
    """

    def encode(text: str, **more: Any) -> Any:
        return tokenizer(text, add_special_tokens=False, verbose=False, **options, **more)

    text, given, due = "", 0, 4 * _REACH  # `given` tokens of `text` have been yielded
    for block in blocks:
        text += block
        if len(text) < due or not tokenizer.is_fast:  # only those tell where their tokens are
            continue
        encoded = encode(text, return_offsets_mapping=True)
        ids, starts = encoded.input_ids, [start for start, _ in encoded.offset_mapping]
        final = max(given, bisect_left(starts, len(text) - _REACH) - 1)
        yield from ids[given:final]
        given, open_count = final, len(ids) - final
        cut = starts[max(0, bisect_left(starts, len(text) - 2 * _REACH) - 1)] if ids else 0
        rest, compared = encode(text[cut:]).input_ids, open_count + _SAME_TOKENS
        if rest[-compared:] == ids[-compared:]:
            text, given = text[cut:], len(rest) - open_count
        due = 2 * len(text)
    yield from encode(text).input_ids[given:]


def chunks_of(tokenizer: Any, blocks: Iterator[str], args: argparse.Namespace) -> Tensor:
    """(chunks, --ctx-size). If texts begin with BOS, it replaces the first token of each chunk."""
    bos = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
    most = None if args.chunks == -1 else args.chunks * args.ctx_size
    stream = chain(bos, token_ids(tokenizer, blocks, split_special_tokens=True))
    ids = np.fromiter(islice(stream, most), np.int64)
    count = len(ids) // args.ctx_size
    if count == 0:
        raise ValueError(
            f"{args.file} has {len(ids):,} tokens, and one chunk needs {args.ctx_size:,}; give a "
            "longer text or a smaller --ctx-size"
        )
    chunks = torch.from_numpy(ids[: count * args.ctx_size]).view(count, -1)
    if bos:
        chunks[:, 0] = bos[0]
    return chunks
