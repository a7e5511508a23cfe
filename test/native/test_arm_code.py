"""What GCC made of the NEON kernels: dot products in their hot loops, and no spills."""

import re
import subprocess
from functools import cache

import pytest
from arm_build import DISASSEMBLER, ISAS, built, needs_qemu
from support import ENCODED, FORMATS, GGML

pytestmark = [needs_qemu, pytest.mark.parametrize("isa", ISAS)]

BRANCH = re.compile(r"(?:b|b\.\w+|[ct]bn?z)\t(?:.*, )?([0-9a-f]+) <")
VECTOR_ON_STACK = re.compile(r"(ld|st)\w+\t\{?[qvds]\d.*\[sp")
MULTIPLY = ("sdot", "smmla", "fmla")


def hot_loops(listing):
    """The instructions of the innermost loops that multiply."""
    code = [(int(at, 16), text) for at, text in re.findall(r"^ *([0-9a-f]+):\t(.*)", listing, re.M)]
    loops = []
    for end, text in code:
        if (branch := BRANCH.match(text)) and (start := int(branch[1], 16)) <= end:
            body = {at: text for at, text in code if start <= at <= end}
            multiplies = any(text.startswith(MULTIPLY) for text in body.values())
            if multiplies and "ret" not in body.values():  # else it is a jump back from the end
                loops.append(body)
    inner = [a for a in loops if not any(b.keys() < a.keys() for b in loops)]
    return [text for body in inner for text in body.values()]


@cache
def kernels(isa):
    """The hot instructions of each kernel, by its name."""
    command = [DISASSEMBLER, "-dC", "--no-show-raw-insn", *built().rglob(f"*.{isa}.o")]
    listing = subprocess.check_output(command, text=True)
    return {
        name: hot_loops(body)
        for name, body in re.findall(r"^[0-9a-f]+ <(.*)>:\n((?:.+\n)+)", listing, re.M)
        if re.search(r"::((decode|prefill)_(int8|floats)|multiply|score|weigh)<", name)
    }


def multiplies(isa, kind):
    """The sets of multiplying instructions that the kernels of one kind have."""
    loops = [code for name, code in kernels(isa).items() if f"::{kind}<" in name]
    return [{text.split()[0] for text in code} & set(MULTIPLY) for code in loops]


def test_int8_products_use_the_dot_product(isa):
    decode, prefill = multiplies(isa, "decode_int8"), multiplies(isa, "prefill_int8")
    assert len(decode) >= len(GGML) + 3 * len(set(GGML) & set(ENCODED)) and all(
        "sdot" in used for used in decode
    )
    wanted = "smmla" if isa == "i8mm" else "sdot"
    assert prefill and all(wanted in used for used in prefill)


def test_float_products_are_fused(isa):
    assert len(multiplies(isa, "decode_floats")) >= len(FORMATS) + 3 * len(ENCODED)
    for kind in ("decode_floats", "prefill_floats", "multiply", "score", "weigh"):
        used = multiplies(isa, kind)
        assert used and all(one == {"fmla"} for one in used), kind


def test_no_hot_loop_spills_a_vector(isa):
    spills = {
        name: list(filter(VECTOR_ON_STACK.match, code)) for name, code in kernels(isa).items()
    }
    assert {name: found for name, found in spills.items() if found} == {}
