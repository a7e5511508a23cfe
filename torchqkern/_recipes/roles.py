"""What each weight of a model is called in a GGUF file. Mixes and importance go by that."""

import re
from collections import Counter
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from torch import nn

from torchqkern._architectures import writer_of
from torchqkern._architectures.names import Name, Names, decoder_of
from torchqkern._architectures.transforms import TiledColumns, Transform
from torchqkern._formats import lookup
from torchqkern._weights.mixes import FALLBACKS, Traits, choose
from torchqkern.nn import QuantExperts, _hf_experts
from torchqkern.nn._convert import Outcome, Slot, is_linear
from torchqkern.nn._hf_models import heads_of, models_around, models_in

_STACKS = {"gate_up": ("ffn_gate_exps", "ffn_up_exps"), "down": ("ffn_down_exps",)}
# A mix leaves these in floating point.
_KEPT = {
    "per_layer_model_proj": "llama.cpp keeps it in floating point",
    "position_embd": "llama.cpp keeps it in floating point",
    "attn_kv_b": "latent attention multiplies by it from both sides",
}


@dataclass(frozen=True)
class Role:
    names: tuple[Name, ...]  # several for experts' gate and up
    columns: TiledColumns | None = None  # how the file reorders them, if it does

    @property
    def place(self) -> tuple[int, str]:
        return int(self.names[0].layer or -1), self.names[0].tensor


def is_experts(module: nn.Module) -> bool:
    return isinstance(module, QuantExperts) or _hf_experts.is_experts(module)


def slots_of(module: nn.Module) -> list[Slot]:
    if is_experts(module):
        return [(module, key) for key in _STACKS]
    return [(module, "weight")] if is_linear(module) or isinstance(module, nn.Embedding) else []


def shape_of(slot: Slot) -> tuple[int, ...]:
    """(..., out_features, in_features)"""
    module: Any = slot[0]
    if isinstance(module, QuantExperts):
        experts, hidden, inner = module.down.shape
        return (experts, hidden, inner) if slot[1] == "down" else (experts, 2 * inner, hidden)
    if slot[1] in _STACKS:
        return _hf_experts.shapes(module)[slot[1]]
    is_transposed = not isinstance(module, nn.Linear | nn.Embedding)
    return tuple(module.weight.shape[::-1] if is_transposed else module.weight.shape)


def owner_of(model: nn.Module) -> Any:
    """The outermost transformers model that `model` holds, or that holds it; or None."""
    candidates = models_in(model)
    if not any(hasattr(x, "generate") for x in candidates):  # the search is slow
        candidates += models_around(model)
    return max(candidates, key=lambda x: sum(1 for _ in x.modules()), default=None)


def _known_roles(owner: Any) -> dict[Slot, Role]:
    config = owner.config.get_text_config()
    if (architecture := writer_of(config.model_type)) is None:
        return {}
    names, roles = Names(architecture), {}
    for path, module in decoder_of(owner).named_modules(prefix="model"):
        for slot in slots_of(module):
            key = "weight" if slot[1] == "weight" else f"{slot[1]}_proj"
            try:
                found = names.of(f"{path.replace('.base_layer', '')}.{key}")
            except KeyError:  # a part that the user or an adapter has added
                continue
            order: Transform = architecture.transform(found[0].tensor, config)
            roles[slot] = Role(tuple(found), order if isinstance(order, TiledColumns) else None)
    return roles


def _guessed_roles(owner: Any) -> dict[Slot, Role]:
    """Of a family that is not loaded here, as far as the `gguf` package knows its names."""
    import gguf

    config, roles = owner.config.get_text_config(), {}
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    number = numbers.get(config.model_type.replace("_", ""), gguf.MODEL_ARCH.LLAMA)
    known = gguf.get_tensor_name_map(number, getattr(config, "num_hidden_layers", 0))
    for path, module in owner.named_modules():
        path = path.replace(".base_layer", "")
        layer = match[1] if (match := re.search(r"\.(\d+)\.", path)) else None
        name = known.get_name(path) or known.get_name(path.partition(".")[2])
        for slot in slots_of(module):
            tensors = _STACKS.get(slot[1]) or ([name.rpartition(".")[2]] if name else [])
            roles[slot] = Role(tuple(Name(layer, tensor, "weight") for tensor in tensors))
    counts = Counter(role.names for role in roles.values())
    return {slot: role for slot, role in roles.items() if role.names and counts[role.names] == 1}


def roles_of(model: nn.Module) -> dict[Slot, Role]:
    """Of all the weights of the model and its owner. One that GGUF has no name for has its path."""
    owner, roles = owner_of(model), {}
    for path, module in (model if owner is None else owner).named_modules():
        for slot in slots_of(module):
            own = path if slot[1] == "weight" else f"{path}.{slot[1]}"
            roles[slot] = Role((Name(None, own, "weight"),))
    if owner is None:
        return roles
    if find_spec("gguf") is None:
        raise ImportError("mixes and importance need the gguf package: pip install gguf")
    roles |= _known_roles(owner) or _guessed_roles(owner)
    heads: Any = [
        x for x in heads_of(owner) if type(x).__module__.startswith("torch") and is_linear(x)
    ]
    if head := max(heads, key=lambda x: x.weight.numel(), default=None):  # and not its adapter
        roles[head, "weight"] = Role((Name(None, "output", "weight"),))
    return roles


def _traits(owner: Any, roles: dict[Slot, Role]) -> Traits:
    config = owner.config.get_text_config()
    first = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    heads = getattr(first, "num_attention_heads", None) or 1
    per_key = heads // (getattr(first, "num_key_value_heads", None) or heads)
    if (getattr(config, "layer_types", None) or [None])[0] == "conv":  # llama.cpp asks layer 0
        per_key = 0
    layers = 1 + max(role.place[0] for role in roles.values())
    is_llama = config.model_type in ("llama", "mistral") and per_key > 1
    weights = {role.place[1]: slot[0] for slot, role in roles.items()}
    head, embedding = (getattr(weights.get(x), "weight", None) for x in ("output", "token_embd"))
    return Traits(
        layers=layers,
        experts=next((shape_of(slot)[0] for slot in roles if slot[1] == "down"), 0),
        heads_per_key=per_key,
        is_70b=layers == 80 and (is_llama or config.model_type == "qwen2"),
        is_tied=head is embedding or bool(getattr(config, "tie_word_embeddings", False)),
    )


def _fitted(format: str, columns: int) -> Outcome:
    if lookup(format).fits(columns):
        return format, ""
    note = f"{format} needs in_features to be a multiple of {lookup(format).block}, got {columns}"
    return (FALLBACKS.get(format) if columns % 32 == 0 else None), note


def choices_of(mix: str, model: nn.Module, roles: dict[Slot, Role]) -> dict[Slot, Outcome]:
    """The mix's format for each Linear, each stack of experts and each embedding of tokens."""
    if (owner := owner_of(model)) is None:
        raise ValueError(
            f"{mix} is a mix, which goes by each weight's part in a transformers model, and this "
            f"{type(model).__name__} is none; give a format, such as {mix[:4]}"
        )
    formats = choose(mix, _traits(owner, roles), (role.place for role in roles.values()))
    return {
        slot: (None, _KEPT[tensor]) if tensor in _KEPT else _fitted(formats[layer, tensor], columns)
        for slot, role in roles.items()
        for (layer, tensor), columns in [(role.place, shape_of(slot)[-1])]
        if not isinstance(slot[0], nn.Embedding) or tensor.endswith("token_embd")
    }
