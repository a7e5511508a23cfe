"""Small random transformers models, and a tokenizer for them."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

_SIZES = {
    "vocab_size": 260,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 259,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "llama": {},
    "gemma2": {},  # tied, with an Embedding class of its own
    "mixtral": _EXPERTS,  # its checkpoints have a tensor for each expert
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 48,  # which no GGML format fits
    },
    "granitemoe": {**_EXPERTS, "tie_word_embeddings": True},
    "gpt_oss": _EXPERTS,  # transposed and interleaved, with biases
}


@torch.no_grad()
def tiny_model(architecture="llama", **options):
    """In FP32, with weights large enough that every part of the model shows in the logits.

    The options are its configuration's. With head_dim=None, the architecture chooses that size.
    """
    options = _SIZES | ARCHITECTURES.get(architecture, {}) | options
    if options["head_dim"] is None:
        del options["head_dim"]
    config = transformers.AutoConfig.for_model(architecture, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.3)
        else:
            parameter.normal_(std=parameter.shape[-1] ** -0.5 * (2 if "q_proj" in name else 1))
    return model


def byte_tokenizer(add_bos=True, chat_template=None):
    """A token for each byte, and then <s>, </s> and <user>."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<user>"])
    if add_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 256)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


@torch.no_grad()
def logits(model):
    return model(torch.arange(14, device=model.device).view(2, 7)).logits


def formats(model):
    """The format of each parameter, or None."""
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: getattr(parameter, "format", None) for name, parameter in parameters}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
