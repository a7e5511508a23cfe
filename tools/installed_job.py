"""What check_install.py runs in each installation. Its argument is the folder test/data."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import torchqkern as tq
import torchqkern.hf


def close(actual: torch.Tensor, expected: torch.Tensor, bound: float) -> None:
    error = float((actual - expected).norm() / expected.norm())
    assert error < bound, f"a relative error of {error:.2g}, over {bound}"


def quantize_and_multiply() -> None:
    for format in ("q4_k", "fp6"):
        model, x = torch.nn.Sequential(torch.nn.Linear(256, 48, bias=False)), torch.randn(5, 256)
        tq.quantize_(model, format)
        close(model(x), x @ model.get_parameter("0.weight").dequantize().T, 1e-2)


def open_a_saved_model_and_generate(data: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(data / "pretrained_v1")
    ids = torch.arange(14).view(2, 7)
    expected = load_file(data / "pretrained_v1_logits.safetensors")["logits"]
    close(model(ids).logits, expected, 1e-2)
    model.set_attn_implementation("torchqkern")
    cache = torchqkern.hf.QuantCache(model.config)
    tokens = model.generate(ids, cache=cache, min_new_tokens=3, max_new_tokens=3)  # type: ignore[misc]
    assert tokens.shape == (2, 10) and cache.nbytes


if __name__ == "__main__":
    package = Path(tq.__file__).parent
    assert package.is_relative_to(sys.prefix), f"{package} is not the installed copy"
    assert (package / "py.typed").is_file()
    torch.manual_seed(0)
    with torch.no_grad():
        quantize_and_multiply()
        open_a_saved_model_and_generate(Path(sys.argv[1]))
    print(f"torchqkern {tq.__version__} ran on torch {torch.__version__}")
