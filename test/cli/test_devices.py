"""--device and --cpu-moe. Where there is no GPU, torch's answers about one are stand-ins."""

import argparse
import json
import warnings
from types import SimpleNamespace

import pytest
import torch
from gguf_files import small_model, write_model
from recording import Recordings
from support import needs_cuda

import torchqkern as tq
from torchqkern._backends import cuda
from torchqkern.cli import _devices, _models, _sampling, bench
from torchqkern.hf import _replay

OLD_DRIVER = "the NVIDIA driver supports up to 12.4"
META = torch.device("meta")


@pytest.fixture(autouse=True)
def hidden_gpus():
    """In place of conftest.py's."""


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Takes each GPU's level, or the reason why it has none."""

    def describe(*gpus, torch_cuda="13.0", has_driver=True):
        def level(index):
            if not gpus[index].startswith("sm"):
                raise RuntimeError(gpus[index])
            return gpus[index]

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(_devices, "_DRIVER_FILES", [tmp_path] * has_driver)
        monkeypatch.setattr(cuda, "level", level)
        stand_in = SimpleNamespace(
            is_available=lambda: bool(gpus),
            device_count=lambda: len(gpus),
            get_device_name=lambda device: "NVIDIA H100",
            synchronize=lambda device: None,
        )
        seen = {"cuda": stand_in, "version": SimpleNamespace(cuda=torch_cuda)}
        seen |= {"device": torch.device, "__version__": "2.13"}
        for module in (_devices, cuda):
            monkeypatch.setattr(module, "torch", SimpleNamespace(**seen))
        return stand_in

    return describe


@pytest.fixture
def loads(monkeypatch):
    """The (device, cpu_moe) that each model is asked for with. It is loaded on the CPU."""
    asked, load = [], _models.load_model

    def on_the_cpu(source, format, dtype, device, cpu_moe):
        asked.append((str(device), cpu_moe))
        return load(source, format, dtype, _devices.CPU, False)

    monkeypatch.setattr(_models, "load_model", on_the_cpu)
    return asked


def commands(files):
    return {
        "generate": ["generate -p hello -n 2 -m", files.gguf],
        "perplexity": [
            "perplexity -c 8 --chunks 1 -f",
            files.text,
            "-m",
            files.gguf,
            "--kl-divergence-base",
            files.gguf,
        ],
        "bench": ["bench -p 2 -n 1 -r 1 -m", files.gguf],
    }


@pytest.mark.parametrize("command", ["generate", "perplexity", "bench"])
def test_each_command_takes_the_first_usable_gpu_or_the_one_named(
    command, run, files, machine, loads
):
    machine("no kernels", "sm90a", "sm80")
    for options, expected in {
        "": ("cuda:1", False),
        "--device cuda:2 --cpu-moe": ("cuda:2", True),
        "-dev CUDA1 -cmoe": ("cuda:1", True),
        "-dev none": ("cpu", False),
    }.items():
        assert "warning" not in run(*commands(files)[command], options).err
        assert set(loads) == {expected}
        loads.clear()
    run.refuses("no kernels", *commands(files)[command], "--device cuda")
    run.refuses("cuda:3 is not there: torch sees 3 CUDA", *commands(files)[command], "-dev cuda:3")


@pytest.mark.parametrize("command", ["generate", "perplexity", "bench"])
def test_gpu_layers_are_all_or_none(command, run, files, machine, loads):
    machine("sm90a")
    for count, expected in {"0": "cpu", "99": "cuda:0", "all": "cuda:0"}.items():
        run(*commands(files)[command], "-ngl", count)
        assert set(loads) == {(expected, False)}
        loads.clear()
    run.refuses("would split the 2 layers", *commands(files)[command], "-ngl 1")
    assert "does nothing" in run(*commands(files)[command], "-ngl 1 -dev cpu").err


@pytest.mark.parametrize(
    ("gpus", "options", "cause"),
    [
        ([OLD_DRIVER], {}, OLD_DRIVER),
        ([], {"torch_cuda": None}, "torch 2.13 is not a CUDA build"),
        ([], {}, "torch finds no GPU"),
    ],
)
def test_the_cpu_beside_a_gpu_comes_with_the_reason(gpus, options, cause, run, files, machine):
    machine(*gpus, **options)
    command = commands(files)["generate"]
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert f"and not on the GPU: {cause}\n" in run(*command).err
        assert "warning" not in run(*command, "--device cpu").err
    run.refuses(cause, *command, "--device cuda")


def test_torchs_own_reason_is_passed_on(machine):
    machine().is_available = lambda: warnings.warn("driver is too old", stacklevel=1)
    with pytest.warns(UserWarning, match="not on the GPU: driver is too old"):
        assert _devices.default() == _devices.CPU


@pytest.mark.filterwarnings("error")
def test_a_machine_that_shows_no_gpu_has_no_warning(machine, monkeypatch):
    machine(has_driver=False)
    assert _devices.default() == _devices.CPU
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert _devices.default() == _devices.CPU


def test_info_has_no_cuda_when_no_gpu_can_be_used(machine, monkeypatch):
    monkeypatch.setattr(cuda, "_load", object)
    machine(OLD_DRIVER)
    assert [tq.info()["cuda"][key] for key in ("available", "reason")] == [False, OLD_DRIVER]
    machine("no kernels", "sm80")
    assert tq.info()["cuda"]["available"]


@pytest.mark.parametrize(("level", "dtype"), [("sm75", torch.float16), ("sm80", torch.bfloat16)])
def test_a_file_goes_straight_to_the_gpu_in_a_dtype_that_it_has(
    level, dtype, files, machine, monkeypatch
):
    machine(level)
    monkeypatch.setattr("torchqkern.hf.load_gguf", lambda path, *args, **options: (args, options))
    device = torch.device("cuda", 0)
    args, options = _models.load_model(_models.find(str(files.gguf)), "none", None, device, True)
    assert args == (dtype,)
    assert options == {"filename": None, "optimize": False, "device": device, "cpu_moe": True}


def test_a_folder_goes_straight_to_the_device(files, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "to", None)
    model = _models.load_model(_models.find(str(files.folder)), "none", None, META, False)
    assert {tensor.device for tensor in [*model.parameters(), *model.buffers()]} == {META}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("moe"), small_model("mixtral")
    model.save_pretrained(root / "float")
    write_model(root / "float.gguf", model, "f32")
    write_model(root / "q8_0.gguf", model)
    tq.quantize_(model, "q8_0")
    model.save_pretrained(root / "q8_0")
    return root


@pytest.mark.parametrize("name", ["float", "float.gguf", "q8_0", "q8_0.gguf"])
def test_cpu_moe_leaves_the_experts_alone_behind(name, mixture):
    format = "q8_0" if name.startswith("float") else "none"
    model = _models.load_model(_models.find(str(mixture / name)), format, None, META, True)
    places = {(".experts." in name, p.device.type) for name, p in model.named_parameters()}
    assert places == {(True, "cpu"), (False, "meta")}


@pytest.mark.parametrize("name", ["float", "float.gguf"])
def test_cpu_moe_refuses_float_experts(name, run, mixture):
    run.refuses("keeps quantized experts on the CPU", "bench -dev cpu --cpu-moe -m", mixture / name)


@pytest.mark.filterwarnings("always")
def test_cpu_moe_without_experts_is_a_warning(run, files):
    for model in (files.folder, files.gguf):
        assert "has no experts" in run("bench -p 2 -n 0 -r 1 -dev cpu --cpu-moe -m", model).err


def test_a_full_gpu_gets_advice(run, files, monkeypatch):
    def full(*args, **options):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", full)
    run.refuses("out of memory. Less of the GPU's memory is", "bench -dev cpu -m", files.folder)


def test_bench_names_the_device(run, files, machine, loads):
    machine("sm90a")
    command = commands(files)["bench"]
    rows = json.loads(run(*command, "-o json -dev cpu,cuda").out)
    assert {(r["device"], r["gpu_info"]) for r in rows} == {("cpu", ""), ("cuda:0", "NVIDIA H100")}
    last_line = run(*command).out.splitlines()[-1]
    assert "; NVIDIA H100; " in last_line and "device cuda:0, cpu_moe False" in last_line


def test_bench_waits_for_the_device_and_records_before_it_reads_the_clock(run, files, monkeypatch):
    log, recordings, forward = [], Recordings(), bench.Engine.forward

    def logged(engine, ids):
        before, logits = len(recordings), forward(engine, ids)
        log.append("record" if len(recordings) > before else str(len(ids)))
        return logits

    def clock():
        log.append("clock")
        return len(log)

    monkeypatch.setattr(_replay, "recorder_for", recordings.recorder_for)
    monkeypatch.setattr(bench.Engine, "forward", logged)
    monkeypatch.setattr(_devices, "wait", lambda device: log.append("wait"))
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=clock))
    run("bench -p 0 -n 2 -r 2 -dev cpu -m", files.gguf)
    recording = "wait clock wait 1 wait record wait clock"
    assert " ".join(log).endswith(f" {recording} wait clock wait 1 wait 1 wait clock" * 2)


@pytest.mark.parametrize(("options", "most"), [("--temp 0", 1), ("--repeat-penalty 2", 40)])
def test_sampling_takes_only_its_candidates_from_the_device(options, most):
    sizes = []

    class OnGpu(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            if function.__name__ in ("cpu", "tolist", "numpy", "item", "__int__", "__float__"):
                sizes.append(args[0].numel())
                return result.as_subclass(torch.Tensor) if function.__name__ == "cpu" else result
            return result

    _sampling.add_arguments(parser := argparse.ArgumentParser())
    args, logits = parser.parse_args([*options.split(), "-s", "1"]), torch.randn(999)
    samplers = (_sampling.Sampler(args, [], [3]) for _ in range(2))
    assert next(samplers)(logits.as_subclass(OnGpu), [5]) == next(samplers)(logits, [5])
    assert max(sizes) == most


@needs_cuda
@pytest.mark.parametrize("options", ["", "--cpu-moe"])
def test_a_model_on_cuda_scores_and_answers_as_on_the_cpu(options, run, files, mixture):
    model = ["--dtype f32 -m", mixture / "q8_0.gguf"]
    scores = [
        json.loads(run("perplexity -c 32 --json -f", files.text, *model, where).out)["ppl"]
        for where in ("-dev cpu", f"-dev cuda {options}")
    ]
    assert scores[1] == pytest.approx(scores[0], rel=0.02)
    assert "decode: 7 tokens" in run("generate -p hi -n 8 --ignore-eos", *model, options).err
