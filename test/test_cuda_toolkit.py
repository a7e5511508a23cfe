"""Which GPUs a build is for, with stand-ins for nvcc and nvidia-smi."""

import re

import pytest

from tools import cuda_toolkit

CUDA_12_4 = "50 52 60 61 70 72 75 80 86 87 89 90"
CUDA_12_8 = f"{CUDA_12_4} 100 101 120"
CUDA_13_0 = "75 80 86 87 88 89 90 100 110 103 120 121"


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Gives the code that nvcc is asked for."""

    def build(known, gpus="", arch_list=""):
        outputs = {"nvcc": [f"sm_{arch}" for arch in known.split()], "nvidia-smi": gpus.split()}
        for program, lines in outputs.items():
            (tmp_path / program).write_text(
                "#!/bin/sh\n:\n" + "".join(f"echo {x}\n" for x in lines)
            )
            (tmp_path / program).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
        flags = cuda_toolkit.Toolkit(tmp_path / "nvcc", tmp_path, tmp_path).gencode_flags()
        pattern = r"-gencode=arch=compute_(\w+),code=((?:sm|compute)_\1)"
        return {re.fullmatch(pattern, flag)[2] for flag in flags}

    return build


@pytest.mark.parametrize(
    ("known", "gpus", "expected", "left_out"),
    [
        (CUDA_13_0, "", "sm_75 sm_80 sm_90a sm_100 sm_110 sm_120 compute_120", ""),
        (CUDA_12_4, "", "sm_75 sm_80 sm_90a compute_90", ""),
        (CUDA_13_0, "8.6 9.0 8.6", "sm_86 sm_90a", ""),
        (CUDA_13_0, "11.0", "sm_110", ""),
        (CUDA_12_4, "8.9 12.0 12.0", "sm_89 sm_90a compute_90", "12.0"),
        (CUDA_12_8, "11.0 12.1", "sm_100 compute_100 sm_120 compute_120", "11.0 12.1"),
        (CUDA_12_4, "6.1 8.0", "sm_80", "6.1"),
        (CUDA_12_4, "7.0", "sm_75 sm_80 sm_90a compute_90", "7.0"),
    ],
)
def test_the_default_is_this_machines_gpus(known, gpus, expected, left_out, build, capsys):
    assert build(known, gpus) == set(expected.split())
    assert re.findall(r"capability (\S+) is left out", capsys.readouterr().err) == left_out.split()


@pytest.mark.parametrize(
    ("arch_list", "expected"),
    [
        ("8.0;9.0a+PTX", "sm_80 sm_90a compute_90"),
        ("7.5, 11.0;", "sm_75 sm_110"),
        ("Turing Ada", "sm_75 compute_75 sm_89 compute_89"),
        ("Ampere;Hopper+PTX", "sm_80 compute_80 sm_90a compute_90"),
        ("Blackwell", "sm_100 sm_120 compute_120"),
        ("Ampere+Tegra;Blackwell+Tegra+PTX", "sm_87 sm_110 compute_110"),
    ],
)
def test_a_list_is_read_as_torch_reads_it(arch_list, expected, build):
    assert build(CUDA_13_0, "8.6", arch_list) == set(expected.split())


@pytest.mark.parametrize(
    ("known", "arch_list", "message"),
    [
        (
            CUDA_12_4,
            "8.0;Blackwell",
            r"has 10\.0, which .* does not know; it builds for 7\.5, 8\.0",
        ),
        (CUDA_13_0, "7.0", "has '7.0'; accepted are"),
        (CUDA_13_0, "Volta", "has 'Volta'; accepted are"),
        ("", "", "--list-gpu-code fails"),
    ],
)
def test_what_cannot_be_built_is_refused_before_compiling(known, arch_list, message, build):
    with pytest.raises(SystemExit, match=message):
        build(known, "", arch_list)
