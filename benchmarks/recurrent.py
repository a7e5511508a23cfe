"""Times a decoder layer with a Gated DeltaNet or a short convolution, fused and stock."""

import copy
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import torchqkern as tq
from benchmarks import options
from benchmarks.report import Report
from benchmarks.timing import check, race
from torchqkern.hf import optimize_

LAYERS: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {  # as in the model of 0.8B
        "layer_types": ["linear_attention", "full_attention"],
        "intermediate_size": 3584,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "intermediate_size": 6656},  # of 350M
}
SHARED = {"hidden_size": 1024, "num_hidden_layers": 2, "vocab_size": 256}
SHARED |= {"num_attention_heads": 8, "num_key_value_heads": 2}


def _call(model: Any, x: torch.Tensor) -> Any:
    layer, cache = model.model.layers[0], DynamicCache(config=model.config)
    return partial(layer, x, position_embeddings=None, cache=cache)


def main(argv: list[str] | None = None) -> None:
    parser = options.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=list(LAYERS), default=list(LAYERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 512])
    options.add_race(parser, seconds=3)
    args = parser.parse_args(argv)
    with options.applied(args) as setting:
        columns = {"model": "", "tokens": "", "fused ms": ".3f", "stock ms": ".3f"}
        report = Report(setting, columns | {"spread": ".0%", "speed-up": ".2f"}, args.json)
        for name in args.models:
            config = AutoConfig.for_model(name, **SHARED, **LAYERS[name])
            stock = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
            tq.quantize_(stock, "q4_0")
            fused = copy.deepcopy(stock)
            optimize_(fused)
            for tokens in args.tokens:
                x = torch.randn(1, tokens, config.hidden_size, dtype=torch.bfloat16)
                calls = {"fused": _call(fused, x), "stock": _call(stock, x)}
                check("fused", calls["fused"]() - x, (calls["stock"]() - x).float(), 5e-2)
                times = race({key: [call] for key, call in calls.items()}, args.seconds)
                report.add(
                    {
                        "model": name,
                        "tokens": tokens,
                        **{f"{key} ms": 1e3 * timing.seconds for key, timing in times.items()},
                        "spread": times["fused"].spread,
                        "speed-up": times["stock"].seconds / times["fused"].seconds,
                    }
                )


if __name__ == "__main__":
    main()
