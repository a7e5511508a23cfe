"""A peft LoRA, as the file that llama.cpp takes with `--lora`.

llama.cpp has one alpha for the file and divides it by each tensor's rank. peft has a factor for
each layer, so what differs goes into B.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchqkern._architectures.names import decoder_of
from torchqkern._architectures.transforms import TiledColumns
from torchqkern._gguf.settings import Settings
from torchqkern._gguf.writing import Planned, write_file
from torchqkern.hf.gguf.config import make_config
from torchqkern.hf.gguf.draft import skeleton
from torchqkern.hf.gguf.export import architecture_for, origin_of
from torchqkern.hf.gguf.sources import Source, find_sources, shapes_of
from torchqkern.hf.gguf.tensors import usual_layout
from torchqkern.nn import _hf_experts

Factors = tuple[Tensor, Tensor]  # B: (..., out_features, rank), A: (..., rank, in_features)
_MERGE = "merge it with merge_and_unload(), and call save_gguf"


def _active(model: nn.Module) -> dict[str, Any]:
    """The configs of the adapters that the model runs."""
    configs, names = getattr(model, "peft_config", None), getattr(model, "active_adapters", [])
    if not configs:
        raise ValueError(f"this {type(model).__name__} has no peft adapter; save it with save_gguf")
    active = {name: configs[name] for name in (names() if callable(names) else names)}
    for name, config in active.items():
        if config.peft_type != "LORA":
            raise ValueError(
                f"{name} is {config.peft_type.value}, and llama.cpp takes LoRA; {_MERGE}"
            )
        for option in ("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices"):
            if getattr(config, option, None):
                raise ValueError(
                    f"llama.cpp's adapters have no {option}, and {name} does; {_MERGE}"
                )
        start = config.init_lora_weights
        if config.bias != "none" or start not in (True, False, "gaussian", "eva", "orthogonal"):
            raise ValueError(
                f"{name} changes the base model too, with bias={config.bias!r} and "
                f"init_lora_weights={start!r}; {_MERGE}"
            )
    return active


def _factors(layer: Any, adapter: str, stock: nn.Module) -> Factors | None:
    """Their product is the change of the weight, in QuantExperts' layout if it is experts'."""
    if adapter in getattr(layer, "lora_variant", ()):
        kind = type(layer.lora_variant[adapter]).__name__
        raise ValueError(f"{adapter} is a {kind}, and llama.cpp takes plain LoRA; {_MERGE}")
    if adapter in layer.lora_embedding_A:
        b, a = layer.lora_embedding_A[adapter].mT, layer.lora_embedding_B[adapter].mT
    elif adapter in layer.lora_A:
        b, a = layer.lora_B[adapter].weight, layer.lora_A[adapter].weight
    else:
        return None
    if a.dim() != 2:
        raise ValueError(f"llama.cpp adapts no {type(stock).__name__}; {_MERGE}")
    b, a = b.detach().to("cpu", torch.float32), a.detach().to("cpu", torch.float32)
    if _hf_experts.is_experts(stock):  # peft keeps all experts' factors in one pair of matrices
        count = _hf_experts.shapes(stock)["down"][0]
        b, a = b.unflatten(1, (-1, count)).permute(2, 0, 1), a.unflatten(0, (count, -1))
        b = _hf_experts._gate_first(stock, b) if layer.parameter_name.startswith("gate_up") else b
    return b * layer.scaling[adapter], a


def _adapted(base: Any, stock: nn.Module, adapters: list[str]) -> Iterator[tuple[str, Factors]]:
    """By the names of the float model's parameters. Several adapters make one of a higher rank."""
    parts = {"model": decoder_of(base), "lm_head": base.get_output_embeddings()}
    for path, layer in nn.ModuleDict(parts).named_modules():
        if not hasattr(layer, "lora_A"):
            continue
        if layer.merged:
            raise ValueError("the adapter is merged; call unmerge_adapter() first, or save_gguf")
        path = path.replace(".base_layer", "")
        found = [x for name in adapters if (x := _factors(layer, name, stock.get_submodule(path)))]
        if found:
            b, a = zip(*found, strict=True)
            key = getattr(layer, "parameter_name", "weight")
            yield f"{path}.{key}", (torch.cat(b, -1), torch.cat(a, -2))


def _in_file(
    parameter: str, factors: Factors, sources: list[Source], shapes: Any
) -> Iterator[tuple[str, Factors]]:
    """B has all the rows of the file's tensor, with zeros for those of other parameters."""
    (b, a), first = factors, 0
    for source in sources:
        order, shape = source.transform, shapes[source.name]
        if not order.moves_rows:
            raise ValueError(f"llama.cpp cannot adapt {parameter}, which it splits; {_MERGE}")
        if len(shape) == 1:
            raise ValueError(f"llama.cpp cannot adapt {parameter}, a vector there; {_MERGE}")
        rows = source.arranged(torch.empty(shape, device="meta")).shape[-2]
        share, first = b[..., first : first + rows, :], first + rows
        if isinstance(order, TiledColumns):
            yield source.name, (share, order.to_gguf(a))
            continue
        whole = b.new_zeros(*shape[:-1], b.shape[-1])
        whole[source.rows] = order.to_gguf(share)
        yield source.name, (whole, a)


def export_adapter(model: Any, path: Path) -> None:
    active = _active(model)
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    stock = skeleton(base.config.get_text_config())
    with origin_of(base) as origin:
        architecture = architecture_for(stock.config, origin)
        if origin is None:
            sources, shapes = usual_layout(architecture, stock.config, shapes_of(stock))
        else:
            settings = Settings(origin)
            sources = find_sources(settings, skeleton(make_config(settings)))
            shapes = {name: info.shape for name, info in origin.tensors.items()}
    pairs = defaultdict(list)
    for parameter, factors in _adapted(base, stock, list(active)):
        is_shared = parameter in ("lm_head.weight", "model.embed_tokens.weight")
        if is_shared and "lm_head.weight" not in sources:
            raise ValueError(
                f"llama.cpp cannot adapt {parameter} in a model whose head is tied to its "
                f"embedding; {_MERGE}"
            )
        for name, pair in _in_file(parameter, factors, sources[parameter], shapes):
            pairs[name].append(pair)
    if not pairs:
        raise ValueError("the adapter changes no weight of the text model")
    alpha = float(next(iter(active.values())).lora_alpha) or 1.0
    tensors: dict[str, Planned] = {}
    for name, its in pairs.items():
        b, a = torch.cat([b for b, _ in its], -1), torch.cat([a for _, a in its], -2)
        b = b * (b.shape[-1] / alpha)
        if name == "token_embd.weight":  # it looks up rows of lora_a
            b, a = a.mT, b
        tensors |= {f"{name}.lora_a": Planned.of(a), f"{name}.lora_b": Planned.of(b)}
    keys = {"general.architecture": architecture.gguf_name, "general.type": "adapter"}
    write_file(path, keys | {"adapter.type": "lora", "adapter.lora.alpha": alpha}, tensors)
