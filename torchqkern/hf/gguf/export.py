"""The metadata and tensors of a model's GGUF file.

A model that `load_gguf` made follows its file, for as long as it fits that. The file has what the
model does not: its keys and vocabulary, floats before they were rounded, and unused tensors. Any
other model is laid out as by llama.cpp's converter.
"""

import copy
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_VERSION, LlamaFileType
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from transformers import PreTrainedModel

from torchqkern._architectures import READERS, writer_of
from torchqkern._architectures.base import Architecture
from torchqkern._architectures.names import decoder_of
from torchqkern._gguf import GgufFile
from torchqkern._gguf.settings import Settings
from torchqkern._gguf.writing import Planned, write_file
from torchqkern.hf.gguf.config import make_config
from torchqkern.hf.gguf.draft import Draft, difference, skeleton
from torchqkern.hf.gguf.model import ORIGIN
from torchqkern.hf.gguf.sampling import sampling_keys
from torchqkern.hf.gguf.sources import find_sources, shapes_of
from torchqkern.hf.gguf.tensors import copied, held_by, plan_tensors, scale_name, usual_layout
from torchqkern.hf.gguf.tokenizer import load_tokenizer
from torchqkern.hf.gguf.tokenizer.saving import settings_keys, tokenizer_keys
from torchqkern.nn import _hf_experts
from torchqkern.nn._convert import MIX

Keys = dict[str, Any]
Tensors = dict[str, Planned]
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@contextmanager
def origin_of(model: Any) -> Iterator[GgufFile | None]:
    """The file that the model was loaded from, if it is still there as it was."""
    path, version = vars(model).get(ORIGIN, (None, None))
    try:
        file = None if path is None else GgufFile(path)
    except (OSError, ValueError):
        file = None
    if file is not None and file.version == version:
        with file:
            yield file
        return
    if path is not None:
        warnings.warn(
            f"{path}, which the model was loaded from, is gone or has changed; what the model "
            "does not hold of it is not saved, such as its floats before they were rounded",
            stacklevel=5,
        )
    yield None


def architecture_for(config: Any, origin: GgufFile | None) -> Architecture:
    name = origin and origin.get("general.architecture", str)
    readers = (x for x in READERS if (x.gguf_name, x.model_type) == (name, config.model_type))
    if (architecture := next(readers, None) or writer_of(config.model_type)) is None:
        known = ", ".join(sorted({x.also_saves or x.model_type for x in READERS}))
        raise ValueError(f"a {config.model_type} model cannot be saved as GGUF; {known} can")
    return architecture


def _is_tied(head: Tensor, embedding: Tensor) -> bool:
    return getattr(head, "_packed", head) is getattr(embedding, "_packed", embedding)


class _Export:
    def __init__(self, model: Any, origin: GgufFile | None) -> None:
        self.model, self.origin = model, origin
        config = copy.deepcopy(model.config.get_text_config())
        self.architecture = architecture_for(config, origin)
        if (head := model.get_output_embeddings()) is None:
            raise ValueError(f"a {type(model).__name__} has no head; GGUF holds a language model")
        self.held = held_by(decoder_of(model), head)
        if foreign := [name for name in self.held if "lora_" in name or "base_layer" in name]:
            raise ValueError(
                f"the model has an adapter, as {foreign[0]}; call merge_and_unload() first, or "
                "save the adapter alone with save_gguf_adapter"
            )
        if {_HEAD, _EMBEDDING} <= self.held.keys():
            weights = (self.held[name].tensors[0] for name in (_HEAD, _EMBEDDING))
            config.tie_word_embeddings = _is_tied(*weights)
            if config.tie_word_embeddings:
                del self.held[_HEAD]
        self.skeleton = skeleton(config)
        self.shapes = shapes_of(self.skeleton)
        self._check_parameters()

    def _check_parameters(self) -> None:
        if odd := sorted(self.held.keys() ^ self.shapes.keys()):
            fault = "has" if odd[0] in self.held else "lacks"
            raise ValueError(
                f"the model {fault} {odd[0]}, unlike the {self.skeleton.config.model_type} model "
                "of its config; it must be whole, and not sharded or wrapped"
            )
        for name, held in self.held.items():
            if sum(tensor.numel() for tensor in held.tensors) != math.prod(self.shapes[name]):
                raise ValueError(
                    f"{name} has shape {tuple(held.tensors[0].shape)}, and the model's config "
                    f"calls for {self.shapes[name]}; it must be whole, and not sharded"
                )

    def as_origin(self, file: GgufFile) -> tuple[Keys, Tensors] | None:
        settings = Settings(file)
        loaded = skeleton(make_config(settings))
        if shapes_of(loaded) != self.shapes or difference(self.skeleton, loaded):
            return None
        shapes = {name: info.shape for name, info in file.tensors.items()}
        tensors = plan_tensors(self.held, find_sources(settings, loaded), shapes, file)
        if tensors is None:
            return None
        stale = {  # they went with blocks that are no longer there
            scale_name(name, suffix)
            for name, tensor in tensors.items()
            for suffix in ("scale", "input_scale")
            if name in file.tensors and file.tensors[name].type == Type.NVFP4 != tensor.type
        }
        kept = {name: copied(file, name) for name in file.tensors if name not in stale}
        return file.typed_metadata(), kept | tensors

    def as_converted(self) -> tuple[Keys, Tensors]:
        config, name = self.skeleton.config, self.architecture.gguf_name
        sources, shapes = usual_layout(self.architecture, config, self.shapes)
        own = self.architecture.keys(config, shapes)
        keys: Keys = {"general.architecture": name, "general.type": "model"}
        if self.origin is not None:
            typed = self.origin.typed_metadata()
            keys |= {key: value for key, value in typed.items() if not key.startswith(f"{name}.")}
        else:
            keys["general.name"] = Path(self.model.config.name_or_path).name or "unnamed"
            keys |= sampling_keys(self.model.generation_config)
        keys |= {f"{name}.{k}": v for k, v in own.items() if not isinstance(v, Tensor | None)}
        tensors = {key: Planned.of(x) for key, x in own.items() if isinstance(x, Tensor)}
        tensors |= plan_tensors(self.held, sources, shapes) or {}
        self._check_reloads(keys, tensors)
        return keys, tensors

    def _check_reloads(self, keys: Keys, tensors: Tensors) -> None:
        without_vocabulary = {k: v for k, v in keys.items() if not k.startswith("tokenizer.")}
        try:
            settings = Settings(Draft(without_vocabulary, tensors))
            reloaded = skeleton(make_config(settings))
            find_sources(settings, reloaded)
            fault = difference(self.skeleton, reloaded) or self._other_gate(reloaded)
        except ValueError as error:
            fault = str(error)
        if fault:
            raise ValueError(f"GGUF cannot hold this model: {fault}")

    def _other_gate(self, reloaded: Any) -> str | None:
        ours, theirs = (
            [_hf_experts.gating(module) for module in filter(_hf_experts.is_experts, x.modules())][
                :1
            ]
            for x in (self.skeleton, reloaded)
        )
        return None if ours == theirs else f"its experts gate as {ours}, and would as {theirs}"

    def with_vocabulary(self, keys: Keys, tokenizer: Any) -> Keys:
        size, file = self.shapes[_EMBEDDING][0], self.origin
        has_own = file is not None and file.tensors["token_embd.weight"].shape[0] == size
        if tokenizer is None and has_own:
            return keys
        if tokenizer is None:
            raise ValueError("a GGUF file holds its vocabulary: pass the model's `tokenizer`")
        own = _tokenizer_of(file) if file is not None and has_own else None
        if own is not None and own.get_vocab() == tokenizer.get_vocab():
            old, new = settings_keys(own), settings_keys(tokenizer)
            changed = {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}
            return {key: x for key, x in (keys | changed).items() if x is not None}
        ends = self.model.generation_config.eos_token_id
        ends = [ends] if isinstance(ends, int) else list(ends or ())
        keys = {key: value for key, value in keys.items() if not key.startswith("tokenizer.")}
        return keys | tokenizer_keys(tokenizer, size, self.architecture.gguf_name, ends)


def _tokenizer_of(file: GgufFile) -> Any:
    try:
        return load_tokenizer(file)
    except ValueError:  # it has none, or one of another kind
        return None


def _file_type(tensors: Tensors, mix: str | None) -> int:
    """llama.cpp shows it, and computes nothing by it."""
    weights: Counter[str] = Counter()
    for name, tensor in tensors.items():
        is_body = name.startswith("blk.")
        weights[tensor.type.name] += math.prod(tensor.shape) * is_body
    most, known = weights.most_common(1)[0][0], LlamaFileType.__members__
    names = [mix.upper()] if mix and most not in ("F32", "F16", "BF16") else []
    names += [most, f"{most}_S", f"{most}_MOE"]
    return int(next((known[f"MOSTLY_{x}"] for x in names if f"MOSTLY_{x}" in known), 0))


def check_exportable(model: PreTrainedModel, tokenizer: Any) -> None:
    """Raises what `export` would of the model's config and tokenizer. It reads no weight."""
    job = _Export(model, None)
    job.with_vocabulary(job.as_converted()[0], tokenizer)


def export(model: PreTrainedModel, path: Path, tokenizer: Any) -> None:
    with origin_of(model) as origin:
        job = _Export(model, origin)
        if empty := [name for name, held in job.held.items() if held.tensors[0].is_meta]:
            raise ValueError(f"{empty[0]} is on the meta device, and has no values to save")
        keys, tensors = (origin and job.as_origin(origin)) or job.as_converted()
        keys = job.with_vocabulary(keys, tokenizer)
        types = {name: tensor.type for name, tensor in tensors.items()}
        if origin is None or types != {name: x.type for name, x in origin.tensors.items()}:
            keys = {key: x for key, x in keys.items() if not key.startswith("quantize.")}
            keys["general.file_type"] = _file_type(tensors, vars(model).get(MIX))
            keys["general.quantization_version"] = GGML_QUANT_VERSION
        if model.config.get_text_config() is not model.config:
            warnings.warn(
                f"only the text model of this {type(model).__name__} is saved", stacklevel=3
            )
        replaces_origin = origin is not None and path.exists() and path.samefile(origin.path)
        write_file(path, keys, tensors)
    if replaces_origin:
        with GgufFile(path) as file:
            vars(model)[ORIGIN] = str(path.absolute()), file.version
