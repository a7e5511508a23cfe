"""Makes a transformers config of a GGUF file's metadata, as its architecture reads it."""

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig

from torchqkern._architectures import READERS
from torchqkern._gguf.settings import Settings
from torchqkern.hf.gguf.tokenizer import special_ids


def make_config(s: Settings) -> PreTrainedConfig:
    named = [known for known in READERS if known.gguf_name == s.architecture]
    if not named:
        names = sorted({known.gguf_name for known in READERS})
        raise ValueError(
            f"{s.file.path} has the architecture {s.architecture!r:.60}; {', '.join(names)} can "
            "be loaded"
        )
    s.refuse_foreign_keys()
    architecture = next(known for known in named if known.takes(s))
    options = architecture.options(s)
    options |= special_ids(s.file, options["vocab_size"])
    try:
        return AutoConfig.for_model(architecture.model_type, **options)
    except (StrictDataclassError, ValueError) as error:
        raise s.file.inconsistent(" ".join(str(error).split())) from error
