"""What is saved. The files in data/ are from when their version was new: never write them again."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import assert_near, assert_same, both_kinds, quant_linear, reloaded

import torchqkern as tq

DATA = Path(__file__).parents[1] / "data"


def stored_values():
    """The weights in the stored files; q8_0, q4_0 and fp6 all hold them exactly."""
    steps = torch.arange(3 * 32.0).view(3, 32)
    return {
        "0.weight": torch.cat([steps[:, :31] - 40, torch.full((3, 1), 127.0)], 1) / 64,
        "1.weight": (steps % 16 - 8) / 4,
        "2.weight": torch.tensor([[28, -0.0625, 1.25, 0, -7], [3.5, 3, -1, 0.5, 0.125]]),
    }


@pytest.mark.parametrize(
    "name", [f"{form}_v{n}.pt" for form in ("state_dict", "plain") for n in (1, 2)]
)
def test_each_version_opens(name):
    state = tq.from_plain(torch.load(DATA / name, weights_only=True))
    assert [(w.format, w.dtype) for w in state.values()] == [
        ("q8_0", torch.float32),
        ("q4_0", torch.float16),
        ("fp6_e3m2", torch.bfloat16),
    ]
    assert_same({key: w.dequantize(torch.float32) for key, w in state.items()}, stored_values())


def test_every_format_of_version_1_keeps_its_values():
    state = tq.from_plain(load_file(DATA / "every_format_v1.safetensors"))
    weights = {key: value for key, value in state.items() if isinstance(value, tq.QuantTensor)}
    assert len(weights) == 30
    for format, weight in weights.items():
        assert weight.format == format
        assert_same(weight.dequantize(), state[f"{format}.values"])


def test_modules_pickled_in_version_1_run():
    saved = torch.load(DATA / "modules_v1.pt", weights_only=False)
    embedding, linear, experts = saved["modules"]
    y = experts(linear(embedding(torch.arange(4))), saved["expert_ids"], torch.ones(4, 2))
    assert_near(y, saved["output"])


def test_a_later_version_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("torchqkern._stored.VERSION", 99)
        torch.save(quant_linear("q4_0").state_dict(), tmp_path / "future.pt")
    with pytest.raises(ValueError, match=r"stored in version 99.*upgrade torchqkern"):
        torch.load(tmp_path / "future.pt", weights_only=True)


def test_a_file_holds_the_canonical_bytes(tmp_path):
    weight = tq.quantize(torch.randn(40, 64), "q5_1")
    torch.save(weight, tmp_path / "weight.pt")
    assert weight.to_ggml().numpy().tobytes() in (tmp_path / "weight.pt").read_bytes()
    for options in ({"mmap": True}, {"map_location": "meta"}):
        assert torch.load(tmp_path / "weight.pt", **options).shape == (40, 64)


def test_tied_weights_are_stored_once_and_load_as_one(tmp_path):
    model = torch.nn.Sequential(*(quant_linear("q8_0", bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    torch.save(model.state_dict(), tmp_path / "tied.pt")
    assert (tmp_path / "tied.pt").read_bytes().count(
        model[0].weight.to_ggml().numpy().tobytes()
    ) == 1
    first, second = torch.load(tmp_path / "tied.pt", weights_only=True).values()
    for alias in (second, copy.copy(first)):
        first.copy_(torch.randn(40, 64))
        assert_same(alias.to_ggml(), first.to_ggml())


def test_a_changed_byte_is_noticed(tmp_path):
    weight, path = tq.quantize(torch.randn(3, 7), "fp5"), tmp_path / "weight.pt"
    torch.save(weight, path)
    whole = path.read_bytes()
    for part in (weight._canonical(), weight._scales):
        good = part.numpy().tobytes()
        path.write_bytes(whole.replace(good, good[:-1] + bytes([good[-1] ^ 1])))
        with pytest.raises(ValueError, match="does not match its checksum"):
            torch.load(path, mmap=True)


def edited(header, **changes):
    text = json.dumps(json.loads(bytes(header.tolist())) | changes)
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("format", "part", "damage"),
    [
        ("q4_0", "data", lambda t: t.roll(32, 0)),
        ("q4_0", "data", lambda t: t.view(2, 20, -1)),
        ("fp6", "scales", lambda t: t.flip(0)),
        ("q4_0", "header", lambda t: edited(t, format="iq4_nl")),
        ("fp6", "header", lambda t: edited(t, format="fp6_e2m3")),
        ("q4_0", "header", lambda t: edited(t, dtype="float16")),
        ("q4_0", "header", lambda t: edited(t, settings={"activations": "float"})),
    ],
)
def test_the_checksum_sees_order_and_meaning(format, part, damage):
    plain = tq.to_plain(quant_linear(format).state_dict())
    plain[f"weight.quant_{part}"] = damage(plain[f"weight.quant_{part}"])
    if plain["weight.quant_data"].dim() == 3:
        plain["weight.quant_scales"] = torch.empty(2, 0)
    with pytest.raises(ValueError, match="does not match its checksum"):
        tq.from_plain(plain)


def test_version_1_is_still_checked():
    plain = torch.load(DATA / "plain_v1.pt", weights_only=True)
    plain["0.weight.quant_data"][1, 5] += 1
    with pytest.raises(ValueError, match="does not match its checksum"):
        tq.from_plain(plain)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "carry",
    [
        lambda state: reloaded(state, weights_only=True),
        lambda state: tq.from_plain(tq.to_plain(state)),
        lambda state: {key: value.detach().clone() for key, value in state.items()},
        copy.deepcopy,
    ],
)
def test_a_state_dict_carries_the_settings_of_layers(carry, assign):
    def layers():
        weights = (tq.quantize(torch.randn(2, n, 32), "q8_0") for n in (64, 32))
        linears = (quant_linear("q4_0") for _ in range(2))
        return torch.nn.ModuleList([*linears, tq.nn.QuantExperts(*weights)])

    source, target = layers(), layers()
    for layer in source:
        layer.activations = "float"
    source[2].keep_on_cpu, target[1].activations = True, "int8"
    target.load_state_dict(carry(source.state_dict()), assign=assign)
    assert [layer.activations for layer in target] == ["float", "int8", "float"]
    assert target[2].keep_on_cpu
    target[0].activations, fresh = None, layers()
    fresh.load_state_dict(carry(target.state_dict()), assign=assign)
    assert fresh[0].activations is None


def test_the_old_file_format_is_refused_not_misread(tmp_path):
    weight = tq.quantize(torch.randn(40, 64), "q4_0")
    torch.save(weight, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    try:
        loaded = torch.load(tmp_path / "old.pt")
    except ValueError as error:
        assert "_use_new_zipfile_serialization=False" in str(error)
    else:  # the unfilled memory happened to be the buffer that was just saved
        assert_same(loaded.to_ggml(), weight.to_ggml())


@both_kinds
def test_safetensors_takes_the_plain_form(format, device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    source, target = quant_linear(format, device), quant_linear(format, device)
    with pytest.raises(RuntimeError, match="to_plain"):
        safetensors.save_file(source.state_dict(), tmp_path / "layer.safetensors")
    safetensors.save_file(tq.to_plain(source.state_dict()), tmp_path / "layer.safetensors")
    target.load_state_dict(tq.from_plain(safetensors.load_file(tmp_path / "layer.safetensors")))
    x = torch.randn(3, 64, device=device)
    assert_same(target(x), source(x))


@pytest.mark.parametrize(
    ("part", "damage", "message"),
    [
        ("data", lambda t: t[:, :-1], "48 bytes a row"),
        ("scales", lambda t: t[:-1], "stored scales must be float32 of shape"),
        ("scales", torch.Tensor.half, "stored scales must be float32 of shape"),
        ("header", None, "lacks 'weight.quant_header'"),
    ],
)
def test_damage_is_an_error(part, damage, message):
    plain = tq.to_plain(quant_linear("fp6").state_dict())
    value = plain.pop(f"weight.quant_{part}")
    if damage:
        plain[f"weight.quant_{part}"] = damage(value)
    with pytest.raises((ValueError, RuntimeError), match=message):
        tq.from_plain(plain)
