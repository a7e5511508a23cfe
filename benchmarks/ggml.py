"""Drives a library with ggml's C API, such as llama.cpp's or ik_llama.cpp's, through ctypes.

Built with OpenMP, as it is by default, the library binds to the runtime that torch has loaded.
The two then share one pool of threads, and neither spins while the other is timed.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t
from ctypes import c_void_p as Pointer
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", Pointer), ("no_alloc", c_bool))


# name: (result, *arguments)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_init": (Pointer, _InitParams),
    "ggml_free": (None, Pointer),
    "ggml_new_tensor": (Pointer, Pointer, c_int, c_int, Pointer),
    "ggml_mul_mat": (Pointer, Pointer, Pointer, Pointer),
    "ggml_mul_mat_id": (Pointer, Pointer, Pointer, Pointer, Pointer),
    "ggml_flash_attn_ext": (Pointer, *[Pointer] * 5, *[c_float] * 3),
    "ggml_new_graph_custom": (Pointer, Pointer, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, Pointer, Pointer),
    "ggml_quantize_chunk": (c_size_t, c_int, Pointer, Pointer, *[c_int64] * 3, Pointer, Pointer),
    "ggml_backend_cpu_init": (Pointer,),
    "ggml_backend_cpu_set_n_threads": (None, Pointer, c_int),
    "ggml_backend_cpu_buffer_type": (Pointer,),
    "ggml_backend_alloc_ctx_tensors_from_buft": (Pointer, Pointer, Pointer),
    "ggml_backend_buffer_free": (None, Pointer),
    "ggml_backend_tensor_set": (None, Pointer, Pointer, c_size_t, c_size_t),
    "ggml_backend_tensor_get": (None, Pointer, Pointer, c_size_t, c_size_t),
    "ggml_backend_supports_op": (c_bool, Pointer, Pointer),
    "ggml_backend_graph_compute": (c_int, Pointer, Pointer),
    # llama.cpp's only
    "ggml_backend_cpu_reg": (Pointer,),
    "ggml_backend_reg_get_proc_address": (Pointer, Pointer, c_char_p),
    "ggml_backend_buft_name": (c_char_p, Pointer),
    "ggml_log_set": (None, Pointer, Pointer),
    **dict.fromkeys(["ggml_swiglu_split", "ggml_mul", "ggml_add"], (Pointer,) * 4),
    "ggml_view_2d": (Pointer, Pointer, Pointer, c_int64, c_int64, c_size_t, c_size_t),
    # ik_llama.cpp's only
    "iqk_repack_tensor": (None, Pointer),
    "ggml_moe_up_gate": (*[Pointer] * 6, c_int),
    "ggml_mul_multi_add": (Pointer,) * 4,
}
_CONTEXT_BYTES = 1 << 20  # for the descriptions of some hundred tensors and graphs
_GRAPH_NODES = 32
_SILU = 10  # among the unary ops
_MASK_ROWS = 64  # some versions read a mask in whole groups of queries
_WARNING_AND_ERROR = (3, 4)


@ctypes.CFUNCTYPE(None, c_int, c_char_p, Pointer)
def _log_warnings(level: int, text: bytes, _: int) -> None:
    if level in _WARNING_AND_ERROR:
        sys.stderr.write(text.decode(errors="replace"))


def _type_of(format: str) -> GGMLQuantizationType:
    return GGMLQuantizationType[format.upper()]


def _shape_of(data: torch.Tensor, format: str) -> tuple[int, ...]:
    """That of the values which `data` stores."""
    block, block_bytes = GGML_QUANT_SIZES[_type_of(format)]
    return (*data.shape[:-1], data.shape[-1] * data.itemsize // block_bytes * block)


def _load(path: Path) -> ctypes.CDLL:
    suffix = ".dylib" if sys.platform == "darwin" else ".so"
    names = [f"libggml-cpu{suffix}", f"libggml{suffix}"]
    file = next((f for f in (path, *(path / name for name in names)) if f.is_file()), None)
    if file is None:
        raise SystemExit(f"--ggml needs {' or '.join(names)}, or its folder; got {path}")
    api = ctypes.CDLL(str(file.resolve()))
    if not hasattr(api, "ggml_backend_cpu_init"):
        raise SystemExit(f"{file} has no ggml CPU back end")
    for name, (result, *arguments) in _SIGNATURES.items():
        if hasattr(api, name):
            getattr(api, name).restype, getattr(api, name).argtypes = result, arguments
    return api


class Product:
    """One graph, ready to run."""

    def __init__(self, api: ctypes.CDLL, backend: int, graph: int, output: int) -> None:
        self._api, self._backend, self._graph, self._output = api, backend, graph, output

    def __call__(self) -> None:
        if status := self._api.ggml_backend_graph_compute(self._backend, self._graph):
            raise RuntimeError(f"ggml failed with status {status}")

    def result(self, shape: Sequence[int]) -> torch.Tensor:
        self()
        out = torch.empty(*shape)
        self._api.ggml_backend_tensor_get(self._output, out.data_ptr(), 0, out.nbytes)
        return out


class Ggml:
    """Methods that take a `scope` hold their memory until it closes."""

    def __init__(self, path: Path) -> None:
        self._api = api = _load(path)
        if hasattr(api, "ggml_log_set"):
            api.ggml_log_set(_log_warnings, None)
        api.ggml_free(api.ggml_init(_InitParams(0, None, True)))  # fills its FP16 tables
        self._backend = api.ggml_backend_cpu_init()
        api.ggml_backend_cpu_set_n_threads(self._backend, torch.get_num_threads())
        self._plain = api.ggml_backend_cpu_buffer_type()

    def quantize(self, weight: torch.Tensor, format: str) -> torch.Tensor:
        """What llama-quantize does to contiguous FP32 rows, on one thread and with no imatrix."""
        rows, columns = weight.shape
        block, block_bytes = GGML_QUANT_SIZES[_type_of(format)]
        data = torch.empty(rows, columns // block * block_bytes, dtype=torch.uint8)
        # The last argument is ik_llama.cpp's alone.
        self._api.ggml_quantize_chunk(
            _type_of(format), weight.data_ptr(), data.data_ptr(), 0, rows, columns, None, None
        )
        return data

    def layouts(
        self, scope: ExitStack, data: torch.Tensor, format: str, copies: int
    ) -> dict[str, list[int]]:
        """Copies of a weight, given as GGML bytes, in each layout that the library has for it."""
        api, shape = self._api, _shape_of(data, format)

        def load(buffer_type: int, after: Callable[[int], None] | None = None) -> list[int]:
            context = self._context(scope)
            tensors = [self._tensor(context, _type_of(format), shape) for _ in range(copies)]
            self._allocate(scope, context, buffer_type)
            if not self._multiplies(context, tensors[0], shape):
                return []
            for tensor in tensors:
                api.ggml_backend_tensor_set(tensor, data.data_ptr(), 0, data.nbytes)
                if after is not None:
                    after(tensor)
            return tensors

        layouts = {"plain": load(self._plain)}
        for buffer_type in self._extra_buffer_types():
            layouts[api.ggml_backend_buft_name(buffer_type).decode().lower()] = load(buffer_type)
        if hasattr(api, "iqk_repack_tensor"):
            layouts["repack"] = load(self._plain, api.iqk_repack_tensor)
        return {name: tensors for name, tensors in layouts.items() if tensors}

    def products(
        self, scope: ExitStack, x: torch.Tensor, cases: Sequence[tuple[int, torch.Tensor | None]]
    ) -> list[Product]:
        """For each (weight, expert ids), mul_mat, or with ids mul_mat_id. All read one x.

        x: (tokens, K), or with ids (tokens, 1 or top_k, K); ids: (tokens, top_k).
        """
        api, context = self._api, self._context(scope)
        inputs: dict[int, torch.Tensor] = {}
        source, outputs = self._input(context, inputs, "f32", x.float()), []
        for weight, ids in cases:
            if ids is None:
                outputs.append(api.ggml_mul_mat(context, weight, source))
            else:
                routing = self._input(context, inputs, "i32", ids.int())
                outputs.append(api.ggml_mul_mat_id(context, weight, source, routing))
        return self._ready(scope, context, inputs, outputs)

    def feed_forwards(
        self,
        scope: ExitStack,
        x: torch.Tensor,
        weights: Sequence[int],
        routings: Sequence[torch.Tensor],
        router_weights: torch.Tensor,
    ) -> list[Product]:
        """For each routing, a layer of SiLU experts (gate, up, down), as fused as the library can.

        x: (tokens, hidden); a routing and router_weights: (tokens, top_k).
        """
        api, context = self._api, self._context(scope)
        inputs: dict[int, torch.Tensor] = {}
        operand = partial(self._input, context, inputs)
        (gate, up, down), (tokens, hidden), top_k = weights, x.shape, router_weights.shape[1]
        source, shares = operand("f32", x[:, None]), operand("f32", router_weights[..., None])

        def fused(ids: int) -> int:
            gated = api.ggml_moe_up_gate(context, up, gate, source, ids, _SILU)
            results = api.ggml_mul_mat_id(context, down, gated, ids)
            return int(api.ggml_mul_multi_add(context, results, shares))

        def stepwise(ids: int) -> int:
            halves = (api.ggml_mul_mat_id(context, w, source, ids) for w in (gate, up))
            results = api.ggml_mul_mat_id(
                context, down, api.ggml_swiglu_split(context, *halves), ids
            )
            view = partial(api.ggml_view_2d, context, api.ggml_mul(context, results, shares))
            row = hidden * x.itemsize
            parts = [view(hidden, tokens, top_k * row, i * row) for i in range(top_k)]
            return int(reduce(partial(api.ggml_add, context), parts))

        layer = fused if hasattr(api, "ggml_moe_up_gate") else stepwise
        outputs = [layer(operand("i32", ids.int())) for ids in routings]
        return self._ready(scope, context, inputs, outputs)

    def attentions(
        self,
        scope: ExitStack,
        query: torch.Tensor,
        caches: Sequence[tuple[torch.Tensor, torch.Tensor]],
        format: str,
        softcap: float,
    ) -> list[Product]:
        """For each (keys, values), causal flash_attn_ext, whose result is (queries, heads, dim).

        query: (heads, queries, dim), the newest positions; keys: (kv_heads, positions, a row).
        """
        api, context = self._api, self._context(scope)
        inputs: dict[int, torch.Tensor] = {}
        (_, queries, dim), positions = query.shape, caches[0][0].shape[1]
        mask = torch.full((queries + -queries % _MASK_ROWS, positions), -torch.inf)
        mask[:queries].triu_(positions - queries + 1)
        operand = partial(self._input, context, inputs)
        source, hidden = operand("f32", query.float()), operand("f16", mask.half())
        options = dim**-0.5, 0, softcap
        outputs = [
            api.ggml_flash_attn_ext(
                context, source, operand(format, keys), operand(format, values), hidden, *options
            )
            for keys, values in caches
        ]
        return self._ready(scope, context, inputs, outputs)

    def _input(
        self, context: int, inputs: dict[int, torch.Tensor], format: str, data: torch.Tensor
    ) -> int:
        tensor = self._tensor(context, _type_of(format), _shape_of(data, format))
        inputs[tensor] = data.contiguous()
        return tensor

    def _ready(
        self, scope: ExitStack, context: int, inputs: dict[int, torch.Tensor], outputs: list[int]
    ) -> list[Product]:
        api, products = self._api, []
        self._allocate(scope, context, self._plain)
        for tensor, value in inputs.items():
            api.ggml_backend_tensor_set(tensor, value.data_ptr(), 0, value.nbytes)
        for output in outputs:
            graph = api.ggml_new_graph_custom(context, _GRAPH_NODES, False)
            api.ggml_build_forward_expand(graph, output)
            products.append(Product(api, self._backend, graph, output))
        return products

    def _extra_buffer_types(self) -> Iterator[int]:
        if hasattr(self._api, "ggml_backend_cpu_reg"):
            address = self._api.ggml_backend_reg_get_proc_address(
                self._api.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
            )
            types = ctypes.CFUNCTYPE(ctypes.POINTER(Pointer), Pointer)(address)(None)
            yield from iter(iter(types).__next__, None)  # the array ends with a null

    def _multiplies(self, context: int, weight: int, shape: Sequence[int]) -> bool:
        x = self._tensor(context, GGMLQuantizationType.F32, (1, shape[-1]))
        if len(shape) == 2:
            product = self._api.ggml_mul_mat(context, weight, x)
        else:
            ids = self._tensor(context, GGMLQuantizationType.I32, (1, 1))
            product = self._api.ggml_mul_mat_id(context, weight, x, ids)
        return bool(self._api.ggml_backend_supports_op(self._backend, product))

    def _context(self, scope: ExitStack) -> int:
        context = self._api.ggml_init(_InitParams(_CONTEXT_BYTES, None, True))
        if not context:
            raise RuntimeError("ggml has no context left")
        scope.callback(self._api.ggml_free, context)
        return int(context)

    def _tensor(self, context: int, type: GGMLQuantizationType, shape: Sequence[int]) -> int:
        sizes = (c_int64 * len(shape))(*reversed(shape))
        return int(self._api.ggml_new_tensor(context, type, len(shape), sizes))

    def _allocate(self, scope: ExitStack, context: int, buffer_type: int) -> None:
        buffer = self._api.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type)
        if not buffer:
            raise MemoryError("ggml could not allocate a buffer")
        scope.callback(self._api.ggml_backend_buffer_free, buffer)
