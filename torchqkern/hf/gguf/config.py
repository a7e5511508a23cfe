"""Makes a transformers config of a GGUF file's metadata, as its architecture reads it."""

import re
from collections import defaultdict

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig

from torchqkern._architectures import READERS
from torchqkern._gguf import GgufFile
from torchqkern._gguf.settings import Settings
from torchqkern.hf.gguf.tokenizer import special_ids

_ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.\d+\.weight")


def _stack_experts(file: GgufFile) -> None:
    """Mixtral's files from before April 2024 have a tensor for each expert."""
    counts: defaultdict[str, int] = defaultdict(int)
    for match in filter(None, map(_ONE_EXPERT.fullmatch, file.tensors)):
        counts[match[1]] += 1
    for stem, count in counts.items():
        parts = [f"{stem}.{expert}.weight" for expert in range(count)]
        if missing := [part for part in parts if part not in file.tensors]:
            raise file.inconsistent(f"it lacks the tensor {missing[0]}")
        file.stack(f"{stem}_exps.weight", parts)


def make_config(s: Settings) -> PreTrainedConfig:
    named = [known for known in READERS if known.gguf_name == s.architecture]
    if not named:
        names = sorted({known.gguf_name for known in READERS})
        raise ValueError(
            f"{s.file.path} has the architecture {s.architecture!r:.60}; {', '.join(names)} can "
            "be loaded"
        )
    s.refuse_foreign_keys()
    _stack_experts(s.file)
    architecture = next(known for known in named if known.takes(s))
    options = architecture.options(s)
    options |= special_ids(s.file, options["vocab_size"])
    try:
        return AutoConfig.for_model(architecture.model_type, **options)
    except (StrictDataclassError, ValueError) as error:
        raise s.file.inconsistent(" ".join(str(error).split())) from error
