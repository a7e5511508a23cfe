"""What the primitives of csrc/cuda/probes.cu give.

The tests hold the emulator to these recordings and `check` holds the user's GPU to them, so a GPU
that passes behaves as the emulator on which the kernels are tested.
"""

import hashlib

import torch

from torchqkern._backends.cuda.hooks import Hooks

_WORDS = 2048

# The start of the SHA-256 of each output, as `digests` gave it under emulation.
RECORDED = {
    "permute": "1613869d396fbb7e",
    "convert": "448170a78171bfd2",
    "multiply_bf16x2": "c170dbd452faf993",
    "load_matrices": "2de9f7ab15013e99",
    "bits": "5431f09b563cadd0",
    "subtract_f16": "4d650e33515bcc1f",
    "subtract_bf16": "f73369a260cc4d57",
    "approximations": "4d1d4cbb1f92c09a",
    "transpose": "610103129df57069",
    "mma_f16": "e91a7a95b199919d",
    "mma_bf16": "d24ae19e44ee4cac",
    "atomics": "2f44ebf29d827d9c",
    "cluster": "5b48efea6a47ad19",
    "wgmma_f16": "fb043157ae8a0ed8",
    "wgmma_bf16": "206f5405998c6598",
    "multiply_add_f16": "46fd4c188e80bc1a",
    "multiply_add_bf16": "70a619ec210ccc41",
    "lanes": "3b8f7ce24ca00b94",
    "mma_tf32": "89f54dc639ff8c9f",
    "copy_box_4d": "b178c071b8f3c5ab",
    "registers": "203b9dd9d14b8891",
    "wgmma_shared_f16": "812e41908335a8c4",
    "wgmma_shared_bf16": "821a606fd8687981",
    "wgmma_transposed_f16": "5b935c14fd115493",
    "wgmma_transposed_bf16": "9c05feb7278692aa",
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
