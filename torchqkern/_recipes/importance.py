"""Importance: how strongly a calibration text drives each input of each weight."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchqkern._recipes.inputs import Inputs, checked
from torchqkern._recipes.layers import layer_by_layer
from torchqkern._recipes.progress import progress
from torchqkern._recipes.roles import Role, is_experts, owner_of, roles_of, shape_of
from torchqkern.nn import _hf_experts
from torchqkern.nn._convert import Slot

MAX_TOKENS = 1 << 17  # at once: the hidden states of all of them are held
_SUMS, _COUNTS = ".in_sum2", ".counts"
_IDS, _LENGTHS = "imatrix.torchqkern.token_ids", "imatrix.torchqkern.lengths"
# Where llama-imatrix has seen the same input, in a file that joins or ties tensors.
_ELSEWHERE = {
    **dict.fromkeys(("attn_q", "attn_k", "attn_v"), "attn_qkv"),
    **dict.fromkeys(("ssm_alpha", "ssm_beta"), "ssm_ba"),
    "attn_qkv": "attn_q",
    "ffn_gate_exps": "ffn_gate_up_exps",
    "ssm_in": "attn_qkv",
    "output": "token_embd",
}


class Entry(NamedTuple):
    """Of one tensor. A Linear has one matrix, and experts one each."""

    sums: Tensor  # (matrices, in_features): of the inputs' squares
    counts: Tensor  # (matrices,): of the tokens


def _sequences(batches: Iterable[Any], vocabulary: float) -> Iterable[Tensor]:
    """Each as (1, tokens), without its padding."""
    if isinstance(batches, str | Mapping):
        raise TypeError(f"batches must be an iterable of token ids, got a {type(batches).__name__}")
    for batch in batches:
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        given = batch.get("input_ids") if isinstance(batch, Mapping) else batch
        try:
            ids = torch.as_tensor(given, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            ids = None
        if ids is None or ids.dim() not in (1, 2) or ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(
                "each batch must be token ids of shape (tokens,) or (sequences, tokens), or a "
                f"tokenizer's result; got {batch!r:.60}"
            )
        if ids.numel() and not 0 <= ids.min() <= ids.max() < vocabulary:
            raise ValueError(
                f"token ids must be from 0 to {vocabulary - 1:,}, got {ids.min()} to {ids.max()}"
            )
        kept = torch.ones_like(ids) if mask is None else torch.as_tensor(mask, device="cpu")
        for row, is_kept in zip(*map(torch.atleast_2d, (ids, kept.bool())), strict=True):
            if is_kept.any():
                yield row[is_kept].long()[None]


def _runs(sequences: Iterable[Tensor]) -> list[list[Tensor]]:
    runs: list[list[Tensor]] = []
    room = 0
    for ids in sequences:
        if ids.numel() > room:
            runs.append([])
            room = MAX_TOKENS
        runs[-1].append(ids)
        room -= ids.numel()
    return runs


def vocabulary_of(model: nn.Module) -> float:
    embedding = None if (owner := owner_of(model)) is None else owner.get_input_embeddings()
    return getattr(embedding, "num_embeddings", math.inf)


def _is_measured(module: nn.Module) -> bool:
    if _hf_experts.is_experts(module):
        return _hf_experts.obstacle(module) is None
    return not isinstance(module, nn.Embedding)


def _needs_gguf() -> None:
    if find_spec("gguf") is None:
        raise ImportError("an importance file needs the gguf package: pip install gguf")


@dataclass(frozen=True, eq=False, repr=False)
class Importance:
    """For `quantize_`. Make one with `measure` or `load`.

    `entries` are llama-imatrix's, by the tensors' names in a GGUF file. `batches` are the token
    ids that were measured, up to 131,072 of them: `quantize_` runs those again, for the
    correlations that error feedback needs. A file of llama-imatrix's has none.
    """

    entries: Mapping[str, Entry]
    batches: tuple[Tensor, ...] = ()
    source: str = ""  # a name for the text, which llama-quantize copies into its file

    def __repr__(self) -> str:
        kept = sum(ids.numel() for ids in self.batches)
        return f"Importance({len(self.entries)} tensors, {self.tokens:,} tokens, {kept:,} kept)"

    @property
    def tokens(self) -> int:
        return int(max((entry.counts.max() for entry in self.entries.values()), default=0))

    @classmethod
    def measure(cls, model: nn.Module, batches: Iterable[Any]) -> Importance:
        """Runs `model` on each of `batches`: token ids, or a tokenizer's result with its mask."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
        runs = _runs(_sequences(batches, vocabulary_of(model)))
        if not runs:
            raise ValueError("batches has no tokens")
        own = set(model.modules())
        roles = {
            x: role for x, role in roles_of(model).items() if x[0] in own and _is_measured(x[0])
        }
        sizes = {module: 0 for module, _ in roles}
        for slot in roles:
            sizes[slot[0]] += math.prod(shape_of(slot))
        entries: dict[str, Entry] = {}
        inputs = Inputs(is_whole=False)
        with progress("Measuring importance", len(runs) * sum(sizes.values())) as count:
            for run in runs:
                for group in layer_by_layer(model, sizes, run, inputs, is_small=True):
                    for module in group:
                        for key, entry in _measured(module, inputs):
                            _add(entries, roles[module, key], entry)
                        count(sizes[module])
                    inputs.clear()
        if not entries:
            raise ValueError(f"this {type(model).__name__} ran no Linear layer or expert")
        return cls(entries, tuple(runs[0]))

    def entry_for(self, slot: Slot, role: Role) -> Entry | None:
        """With its columns in the model's order."""
        name = role.names[0]
        for each in map(str, (name, name.beside(_ELSEWHERE.get(name.tensor, name.tensor)))):
            if (entry := self.entries.get(each)) is None:
                continue
            *stack, _, columns = shape_of(slot)
            if entry.sums.shape != (expected := (math.prod(stack), columns)):
                raise ValueError(
                    f"importance is of another model: it has {tuple(entry.sums.shape)} matrices "
                    f"and inputs for {each}, and the model has {expected}"
                )
            return (
                entry._replace(sums=role.columns.from_gguf(entry.sums)) if role.columns else entry
            )
        return None

    def save(self, path: str | os.PathLike[str], *, keep_text: bool = False) -> None:
        """As llama-imatrix's GGUF file. People share those, so it holds `batches` only if asked."""
        _needs_gguf()
        from torchqkern._gguf.header import MAX_NAME_BYTES
        from torchqkern._gguf.writing import Planned, write_file

        tensors: dict[str, Planned] = {}
        for name, (sums, counts) in self.entries.items():
            if len((name + _SUMS).encode()) > MAX_NAME_BYTES:
                raise ValueError(f"GGUF has no name for {name}, and its path is too long for one")
            tensors |= {name + _SUMS: Planned.of(sums), name + _COUNTS: Planned.of(counts[:, None])}
        lengths = [ids.numel() for ids in self.batches]
        size = max(lengths, default=512)
        keys: dict[str, Any] = {
            "general.type": "imatrix",
            "imatrix.datasets": [self.source or "unnamed"],
            "imatrix.chunk_count": max(self.tokens // size, 1),
            "imatrix.chunk_size": size,
        }
        if lengths and keep_text:
            keys |= {_IDS: torch.cat(self.batches, 1)[0].tolist(), _LENGTHS: lengths}
        write_file(path, keys, tensors)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Importance:
        """From `save`, or from llama-imatrix."""
        _needs_gguf()
        from torchqkern._gguf.file import GgufFile

        try:
            file = GgufFile(os.path.expanduser(path))
        except ValueError as error:
            if "is not a GGUF file" not in str(error):
                raise
            advice = "convert an old imatrix with `llama-imatrix --in-file OLD -o NEW.gguf`"
            raise ValueError(f"{error}; {advice}") from None
        with file:
            if (kind := file.get("general.type", str, "model")) != "imatrix":
                raise file.unsupported(f"its general.type is {kind!r:.40}, and not 'imatrix'")
            stems = [name.removesuffix(_SUMS) for name in file.tensors if name.endswith(_SUMS)]
            if not stems:
                raise file.inconsistent("it has no sums")
            entries = {stem: _read_entry(file, stem) for stem in stems}
            source = ", ".join(map(str, file.get("imatrix.datasets", list, [])))
            return cls(entries, _read_batches(file), source)


def _measured(module: nn.Module, inputs: Inputs) -> Iterable[tuple[str, Entry]]:
    def entry(parts: Iterable[tuple[Tensor, float]]) -> Entry:
        sums, counts = zip(*parts, strict=True)
        return Entry(checked(torch.stack(sums)).cpu(), torch.tensor(counts, device="cpu").float())

    if is_experts(module) and (experts := inputs.experts(module)) is not None:
        yield from ((key, entry(experts.squares(key))) for key in ("gate_up", "down"))
    elif (moments := inputs.linears.get(module)) is not None:
        yield "weight", entry([(moments.sums, moments.tokens)])


def _add(entries: dict[str, Entry], role: Role, entry: Entry) -> None:
    sums = role.columns.to_gguf(entry.sums) if role.columns else entry.sums
    for name in map(str, role.names):
        before = entries.get(name, (0, 0))
        entries[name] = Entry(sums + before[0], entry.counts + before[1])


def _read_entry(file: Any, stem: str) -> Entry:
    from torchqkern._gguf.file import is_float

    names = stem + _SUMS, stem + _COUNTS
    if not all(name in file.tensors and is_float(file.tensors[name].type) for name in names):
        raise file.inconsistent(f"it must have {' and '.join(names)}, both of floats")
    sums, counts = (file.read(name).floats(torch.float32).flatten() for name in names)
    if len(sums) % len(counts):
        raise file.inconsistent(f"{stem} has {len(sums):,} sums for {len(counts):,} counts")
    if not all(x.isfinite().all() and x.min() >= 0 for x in (sums, counts)):
        raise file.inconsistent(f"the sums and counts of {stem} must be finite, and not negative")
    return Entry(sums.view(len(counts), -1), counts)


def _read_batches(file: Any) -> tuple[Tensor, ...]:
    ids, lengths = (file.get(key, list, []) for key in (_IDS, _LENGTHS))
    are_counts = all(type(n) is int and 0 <= n < 1 << 31 for n in ids + lengths)
    if not are_counts or sum(lengths) != len(ids) or 0 in lengths:
        raise file.inconsistent(f"{_LENGTHS} must cut {_IDS} into sequences of token ids")
    return tuple(torch.tensor([ids], device="cpu").split(lengths, 1)) if ids else ()
