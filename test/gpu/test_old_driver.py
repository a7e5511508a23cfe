"""A driver that is older than our CUDA runtime, which the emulator gives as 13.0."""

import pytest
from support import error_of

TOO_OLD = "torchqkern was built with CUDA 13.0, and the NVIDIA driver supports up to"
REBUILD = "update the driver, or build torchqkern again with the nvcc of CUDA"


@pytest.mark.parametrize(
    ("status", "driver", "message"),
    [
        (35, 12040, f"{TOO_OLD} 12.4: {REBUILD} 12.4"),
        (222, 12080, f"{TOO_OLD} 12.8: {REBUILD} 12.8"),
        (35, 11080, f"{TOO_OLD} 11.8: update the driver"),
        (35, 0, "torchqkern finds no NVIDIA driver"),
        (1, 13000, "CUDA error while selecting the device: invalid argument"),
    ],
)
def test_the_error_names_both_versions(status, driver, message, emulator):
    assert (
        error_of(emulator.call, "simt_check_driver", status, driver) == f"RuntimeError: {message}"
    )
