"""Stands in for torch.mps.compile_shader: the shipped shaders run on the fibers of ../machine.h.

Arguments are bound as torch/csrc/mps/Module.cpp binds them, and on CPU tensors. Each buffer is
moved next to a guard page for the launch.
"""

import ctypes
import platform
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import metal_rules
import torch
from support import LARGEST_GUARDED, before_guard_page

from tools import native_build

HERE = Path(__file__).parent
CLANG = shutil.which("clang++")
BUILD = native_build.ROOT / "build" / "simt_metal"

_FLAGS = [f"-I{HERE}", "-x", "c++", "-nostdinc", "-flax-vector-conversions=none"]
_FLAGS += ["-Wall", "-Wextra", "-Werror", "-Wno-unknown-attributes", "-Wno-unused"]
_FLAGS += ["-Wc++17-extensions", "-Wno-sign-compare", "-Wno-duplicate-decl-specifier"]
_FLAGS += ["-Wno-unused-parameter", "-Xclang", "-fnative-half-type"]
_CHECKS = "alignment,array-bounds,shift-exponent,integer-divide-by-zero,signed-integer-overflow"
_CODE = ["-std=c++17", "-fPIC", "-ffp-contract=off", "-ftrivial-auto-var-init=pattern"]
_CODE += [f"-fsanitize={_CHECKS}", "-fsanitize-minimal-runtime", "-fno-sanitize-link-runtime"]
_CODE += ["-mf16c", "-mfma"] * (platform.machine() == "x86_64")
_ATTRIBUTES = {
    "threadgroup_position_in_grid": "uint3{group[0], group[1], group[2]}",
    "thread_position_in_grid": "uint3{group[0] * TQ_SIMDGROUPS * 32 + index, group[1], group[2]}",
    "simdgroup_index_in_threadgroup": "index / 32",
    "thread_index_in_simdgroup": "index % 32",
}
_ALIGNMENT = 16  # a Metal buffer has more, but no shader relies on it

settings = SimpleNamespace(seed=0, removed_barrier=0)  # the barrier's line
_errors = torch.zeros(32, dtype=torch.int64, device="cpu")  # as c10/metal/error.h has them


def synchronize():
    """Raises what shaders have reported, as torch does at a sync."""
    number, text = int(_errors[0]), ctypes.string_at(_errors[1:].data_ptr()).decode()
    _errors.zero_()
    if text:
        raise RuntimeError(f"{text}{number}")


@cache
def _runtime():
    command = [*native_build.CXX, f"-I{HERE.parent / 'include'}", f"-I{HERE.parent}"]
    command += [*native_build.CXX_FLAGS, "-O2", "-U_FORTIFY_SOURCE"]
    sources = HERE.parent / "machine.cpp", HERE.parent / "memory.cpp", HERE / "runtime.cpp"
    units = [native_build.Unit(source, command) for source in sources]
    native_build.run_ninja([native_build.Library("runtime", units, [])], BUILD)
    runtime = ctypes.CDLL(str(BUILD / "runtime.so"))
    runtime.simt_dispatch.restype = ctypes.c_char_p
    return runtime


@cache
def _half_arguments():
    """The flag that lets a function take and return a half, which clang 16 renamed."""
    version = subprocess.check_output([CLANG, "-dumpversion"], text=True)
    is_old = int(version.split(".")[0]) < 16
    return ["-Xclang", f"-f{'allow' if is_old else 'native'}-half-arguments-and-returns"]


def _clang(source, *flags):
    command = [CLANG, *_half_arguments(), *_FLAGS, "-", *flags]
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SyntaxError(done.stderr)


def _for_host(source):
    """Threadgroup memory is no local variable here; it is a reference into the machine's."""
    return metal_rules.THREADGROUP_ARRAY.sub(
        r"typedef \1 Staged\3; "
        r'static_assert(sizeof(Staged) <= simt::kThreadgroupBytes, "too much threadgroup memory"); '
        r"auto& \2 = *(threadgroup Staged*)simt_threadgroup_memory();",
        source,
    )


def check(source):
    """Raises SyntaxError for what Metal 3.1, which is C++14, would reject."""
    metal_rules.check(source)
    _clang(_for_host(source), "-std=c++14", "-DSIMT_STRICT", "-fsyntax-only")


def _entry(name, parameters):
    arguments, sizes = [], []
    for type, attribute, index in parameters:
        if attribute != "buffer":
            arguments.append(_ATTRIBUTES[attribute])
        elif type.endswith("&"):
            arguments.append(f"*({type[:-1]}*)buffers[{index}]")
            sizes.append(f"sizeof({type[:-1]})")
        else:
            arguments.append(f"({type})buffers[{index}]")
            sizes.append("0")
    return f"""
        extern "C" const uint sizes[] = {{{", ".join(sizes)}}};
        extern "C" void body(void** buffers, const uint* group, uint index) {{
          {name}({", ".join(arguments)});
        }}"""


class _Function:
    thread_execution_width = 32

    def __init__(self, library, count):
        self.body, self.sizes = library.body, list((ctypes.c_uint * count).in_dll(library, "sizes"))

    def __call__(self, *arguments, threads, group_size, error_buf_idx=None):
        if error_buf_idx is not None:
            assert error_buf_idx == len(arguments)
            arguments += (_errors,)
        assert group_size[1:] == (1, 1) and group_size[0] % 32 == 0 and group_size[0] <= 1024
        assert threads[0] % group_size[0] == 0 and all(0 < size < 2**32 for size in threads)
        moved, kept, addresses = {}, [], []
        for argument, size in zip(arguments, self.sizes, strict=True):
            if isinstance(argument, torch.Tensor):
                assert size == 0 and argument.numel() > 0
                offset = argument.storage_offset() * argument.element_size()
                addresses.append(_move(argument, moved).data_ptr() + offset)
            else:
                type = ctypes.c_int64 if isinstance(argument[0], int) else ctypes.c_float
                kept.append((type * len(argument))(*argument))
                assert ctypes.sizeof(kept[-1]) == size, "a list and its struct differ in size"
                addresses.append(ctypes.addressof(kept[-1]))
        fault = _runtime().simt_dispatch(
            self.body,
            (ctypes.c_void_p * len(addresses))(*addresses),
            (ctypes.c_uint * 3)(threads[0] // group_size[0], *threads[1:]),
            *(group_size[0], settings.seed, settings.removed_barrier),
        )
        if fault:
            raise RuntimeError(fault.decode())
        for original, copy in moved.values():
            if copy is not original:
                assert (copy[len(original) :] == 255).all(), "a write past the end of a buffer"
                ctypes.memmove(original.data_ptr(), copy.data_ptr(), len(original))


def _move(tensor, moved):
    storage = tensor.untyped_storage()
    if storage.data_ptr() not in moved:
        original = copy = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        if len(original) <= LARGEST_GUARDED:
            padding = original.new_full((-len(original) % _ALIGNMENT,), 255)
            copy = before_guard_page(torch.cat([original, padding]))
        moved[storage.data_ptr()] = original, copy
    return moved[storage.data_ptr()][1]


_checked = set()


@cache
def compile_shader(source):
    """Templates are checked as they are used: so whenever a file or a macro's value is new."""
    macros, _, text = source.partition("#line")
    if not _checked.issuperset(parts := [text, *macros.splitlines()]):
        check(source)
        _checked.update(parts)
    _runtime()
    name, parameters = metal_rules.kernel_of(metal_rules.without_comments(source))
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/shader.so"
        link = ["-x", "none", str(BUILD / "runtime.so"), "-shared", "-nostdlib", "-o", path]
        _clang(_for_host(source) + _entry(name, parameters), *_CODE, *link)
        library = ctypes.CDLL(path)
    count = sum(attribute == "buffer" for _, attribute, _ in parameters)
    return SimpleNamespace(**{name: _Function(library, count)})
