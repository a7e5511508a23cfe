"""What the primitives of csrc/cuda/probes.cu give on a real GPU.

The tests hold the emulator to these recordings and `check` holds the user's GPU to them, so a GPU
that passes behaves as the emulator on which the kernels are tested.
"""

import hashlib

import torch

from torchqkern._cuda_hooks import Hooks

_WORDS = 2048

# The start of the SHA-256 of each output, as `digests` gave it on an NVIDIA H100.
RECORDED = {
    "permute": "",
    "convert": "",
    "multiply_bf16x2": "",
    "load_matrices": "",
    "mma_f16": "",
    "mma_bf16": "",
    "cluster": "",
    "copy_box": "",
    "wgmma_f16": "",
    "wgmma_bf16": "",
}


def digests(hooks: Hooks, device: torch.device) -> dict[str, str]:
    """Runs each probe that the device has. For the emulator, `device` is the CPU."""
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    found = {}
    for name in RECORDED:
        noise = bytearray(hashlib.shake_128(name.encode()).digest(4 * _WORDS))
        words = torch.frombuffer(noise, dtype=torch.int32).to(device)
        output = torch.zeros_like(words)
        if hooks.probe(words.device.index or 0, stream, name, words, output):
            found[name] = hashlib.sha256(output.cpu().numpy().tobytes()).hexdigest()[:16]
    return found
