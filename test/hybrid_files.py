"""Small models with recurrent layers, and their files as llama.cpp's converter writes them."""

import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import _stored, write
from tiny_models import tiny_model

IDS = torch.arange(3, 23).view(2, 10)
PADDED = {"attention_mask": (torch.arange(10) >= torch.tensor([[3], [0]])).long()}
_DELTA_NET = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,  # half a block of q8_0
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "layer_types": ["linear_attention", "full_attention"],
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_EXPERTS |= {"shared_expert_intermediate_size": 64}
# transformers' name: GGUF's name, and the options that set this architecture apart.
HYBRIDS = {
    "qwen3_5_text": ("qwen35", _DELTA_NET),
    "qwen3_5_moe_text": ("qwen35moe", _DELTA_NET | _EXPERTS | {"linear_value_head_dim": 32}),
    "qwen3_next": ("qwen3next", _DELTA_NET | _EXPERTS),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}),
}
NAMES = dict(
    pair.split("=")
    for pair in """
    model.embed_tokens=token_embd model.norm=output_norm lm_head=output
    input_layernorm=attn_norm post_attention_layernorm=post_attention_norm
    q_proj=attn_q k_proj=attn_k v_proj=attn_v o_proj=attn_output q_norm=attn_q_norm
    k_norm=attn_k_norm gate_proj=ffn_gate up_proj=ffn_up down_proj=ffn_down
    gate=ffn_gate_inp experts.gate_up_proj=ffn_gate_up_exps experts.down_proj=ffn_down_exps
    shared_expert.gate_proj=ffn_gate_shexp shared_expert.up_proj=ffn_up_shexp
    shared_expert.down_proj=ffn_down_shexp shared_expert_gate=ffn_gate_inp_shexp
    in_proj_qkv=attn_qkv in_proj_z=attn_gate in_proj_b=ssm_beta in_proj_a=ssm_alpha
    in_proj_qkvz=ssm_in in_proj_ba=ssm_ba conv1d=ssm_conv1d A_log=ssm_a dt_bias=ssm_dt
    norm=ssm_norm linear_attn.out_proj=ssm_out
    model.embedding_norm=token_embd_norm operator_norm=attn_norm ffn_norm=ffn_norm
    self_attn.out_proj=attn_output q_layernorm=attn_q_norm k_layernorm=attn_k_norm
    w1=ffn_gate w3=ffn_up w2=ffn_down
    conv=shortconv.conv conv.in_proj=shortconv.in_proj conv.out_proj=shortconv.out_proj
    """.split()  # noqa: SIM905
)


def hybrid_model(model_type, **options):
    own = {"num_attention_heads": 4, "num_key_value_heads": 2, "attn_implementation": "eager"}
    own |= {"eos_token_id": None}
    return tiny_model(model_type, **own | HYBRIDS[model_type][1] | options)


def metadata_of(model, **changes):
    """In the changes' keys, __ stands for a dot."""
    c, architecture = model.config, HYBRIDS[model.config.model_type][0]
    attends = [kind == "full_attention" for kind in c.layer_types]
    own = {"block_count": len(attends), "context_length": 256, "embedding_length": 64}
    own |= {"attention.head_count": 4, "rope.freq_base": c.rope_parameters["rope_theta"]}
    if architecture == "lfm2":
        own["feed_forward_length"] = model.model.layers[0].feed_forward.w1.out_features
        own |= {"attention.head_count_kv": [2 * x for x in attends], "shortconv.l_cache": 3}
        own |= {"attention.layer_norm_rms_epsilon": c.norm_eps}
    else:
        own |= {"attention.head_count_kv": 2, "attention.key_length": 32, "rope.dimension_count": 8}
        own |= {"attention.layer_norm_rms_epsilon": c.rms_norm_eps, "full_attention_interval": 2}
        own |= {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2}
        own |= {"ssm.time_step_rank": 6, "ssm.inner_size": 6 * c.linear_value_head_dim}
        is_dense = architecture == "qwen35"
        own |= (
            {"feed_forward_length": 96} if is_dense else {"expert_count": 4, "expert_used_count": 2}
        )
        own["rope.dimension_sections"] = None if architecture == "qwen3next" else [2, 1, 1, 0]
    own |= {key.replace("__", "."): value for key, value in changes.items()}
    return {"general.architecture": architecture} | {
        f"{architecture}.{k}": v for k, v in own.items()
    }


def name_in_file(parameter, names=NAMES):
    path = parameter.removesuffix(".weight").split(".")
    tensor = names.get(".".join(path[-2:])) or names[path[-1]]
    suffix = {"ssm_a": "", "ssm_dt": ".bias", "exp_probs_b": ".bias"}.get(tensor, ".weight")
    return (f"blk.{path[2]}." if "layers" in path else "") + tensor + suffix, tensor


def _value_heads(count, first=0):
    """Which feature of the model each one in the file is."""
    heads = torch.arange(first, count).chunk(6)
    return torch.cat([torch.arange(first), *(heads[i] for i in (0, 3, 1, 4, 2, 5))])


@torch.no_grad()
def tensors_of(model):
    """name: (data, type), with matrices in q8_0. The model is rounded to match."""
    architecture, tensors = HYBRIDS[model.config.model_type][0], {}
    for parameter, value in model.named_parameters():
        name, tensor = name_in_file(parameter)
        value, index = value.detach(), slice(None)
        if architecture.startswith("qwen35"):
            if tensor in ("attn_qkv", "ssm_conv1d"):
                index = _value_heads(len(value), 64)
            elif tensor in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
                index = _value_heads(len(value))
            elif tensor == "ssm_out":
                index = index, _value_heads(value.shape[1])
        data = value[index].clone()
        if data.dim() == 1 or tensor.endswith(("conv", "conv1d")) or "gate_inp" in tensor:
            is_shifted = (
                architecture != "lfm2" and tensor.endswith("_norm") and tensor != "ssm_norm"
            )
            data = -data.exp() if tensor == "ssm_a" else data + is_shifted
            tensors[name] = data.squeeze(), Type.F32
        else:
            tensors[name] = _stored(data, "q8_0")
            value[index] = data
    return tensors


def write_hybrid(path, model, **changes):
    return write(path, metadata_of(model, **changes), tensors_of(model))


@torch.no_grad()
def logits(model, cache=None):
    parts = IDS.split([5, 3, 1, 1] if cache is not None else 10, 1)
    return torch.cat([model(part, cache=cache).logits for part in parts], 1)


def assert_close(result, expected):
    torch.testing.assert_close(result, expected, atol=1e-3, rtol=1e-3)


def assert_generate_alike(model, stock, ids=IDS, **options):
    options |= {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    result, expected = (m.generate(ids, pad_token_id=1, **options) for m in (model, stock))
    assert torch.equal(result.sequences, expected.sequences)
    assert_close(torch.stack(result.logits), torch.stack(expected.logits))
    return result
