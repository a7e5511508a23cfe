"""QuantTensor: a packed weight that poses as the float tensor it was made from."""

from __future__ import annotations

import copyreg
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern._backends.layout import FLOAT_DTYPES, check_device
from torchqkern._formats import GGML, Format, lookup
from torchqkern._ops import autograd
from torchqkern._ops.library import ops
from torchqkern._weights.adapters import called_from, copying_to_train, saving_an_adapter

# The parts of QuantTensor that are written in modules which import this one; aten.py fills it.
HOOKS: dict[str, Callable[..., Any]] = {}
# The torch functions that run on its quantized values; the modules that define them fill it.
FUNCTION_HANDLERS: dict[Any, Callable[..., Any]] = {}

_NO_CONTEXT = nullcontext()


def outside_inference_mode() -> AbstractContextManager[Any]:
    """Weights outlive the mode they were made in, so none of their parts is an inference tensor."""
    # torch.inference_mode(False) is this guard, in a wrapper that costs several times as much.
    return torch._C._InferenceMode(False) if torch.is_inference_mode_enabled() else _NO_CONTEXT


def finish(writes: Callable[[], None]) -> None:
    """Runs `writes`, which belong together and can be repeated, to their end even after Ctrl-C."""
    try:
        writes()
    except KeyboardInterrupt:
        writes()
        raise


def check_dtype(dtype: torch.dtype, name: str) -> None:
    if dtype not in FLOAT_DTYPES:
        got = dtype if isinstance(dtype, torch.dtype) else f"{dtype!r}, which is no torch.dtype"
        raise TypeError(f"{name} must be float32, bfloat16 or float16, got {got}")


def check_plain(value: object, name: str) -> None:
    if isinstance(value, QuantTensor):
        raise TypeError(f"{name} is already quantized, as {value.format}; call dequantize() first")
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {value.layout}")


def _scales_of_rows(given: Tensor | None, format: Format, blocks: Tensor) -> Tensor:
    shape = (*blocks.shape[:-2], format.scale_count(blocks.shape[-2]))
    if given is None:
        return blocks.new_ones(shape, dtype=torch.float32)
    if not format.has_row_scales:
        raise ValueError(
            f"{format.name} keeps all its scales in its blocks, so takes no row_scales"
        )
    check_plain(given, "row_scales")
    try:
        return given.detach().float().broadcast_to(shape)
    except RuntimeError:
        raise ValueError(
            f"row_scales must broadcast to {shape}, got shape {tuple(given.shape)}"
        ) from None


class QuantTensor(Tensor):
    """A frozen, quantized weight of shape (..., out_features, in_features).

    Make one with `quantize` or `QuantTensor.from_ggml`. Its `dtype` is that of the float tensor
    it stands for; changing it never touches the quantized values.
    """

    _packed: Tensor  # uint8, in the layout of its device
    _scales: Tensor  # FP32
    _description: tuple[str, int, int]  # format, out_features, in_features: as the ops take them
    _settings: Mapping[str, Any] = {}  # in a state dict, those of the layer that it came from
    _is_alias = False  # whether it was made as another name for a tensor's memory, or a part of it
    _origin: QuantTensor | None = None  # the tensor whose `.data` it is

    @staticmethod
    def __new__(
        cls: type[QuantTensor],
        packed: Tensor,
        scales: Any = None,
        description: Any = None,
        dtype: Any = None,
        *,
        requires_grad: bool = False,
    ) -> QuantTensor:
        if scales is None:  # accelerate makes a parameter with `type(old)(value, requires_grad=)`
            if not isinstance(packed, QuantTensor):
                raise TypeError(
                    f"QuantTensor() takes a QuantTensor, got {type(packed).__name__}; make one "
                    "with torchqkern.quantize"
                )
            return torch.nn.Parameter(packed, requires_grad)  # type: ignore[return-value]
        shape = (*scales.shape[:-1], *description[1:])
        with outside_inference_mode():
            self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.device)
        torch._C._set_throw_on_mutable_data_ptr(self)  # the wrapper has no memory of its own
        self._packed, self._scales, self._description = packed, scales, description
        return self

    @classmethod
    def from_ggml(
        cls,
        blocks: Tensor,
        format: str,
        dtype: torch.dtype = torch.float32,
        row_scales: Tensor | None = None,
    ) -> QuantTensor:
        """From uint8 `blocks` of shape (..., out_features, bytes a row), as in a GGUF file.

        nvfp4's rows are multiplied by `row_scales`, which broadcasts to (..., out_features).
        """
        spec = lookup(format)
        if spec.is_fpx:
            raise ValueError(f"format must be one of GGML's, {', '.join(GGML)}; got {format!r}")
        check_plain(blocks, "blocks")
        if blocks.dtype != torch.uint8:
            raise TypeError(f"blocks must be uint8, got {blocks.dtype}")
        block_bytes = spec.row_bytes(spec.block)
        if blocks.dim() < 2 or blocks.shape[-1] % block_bytes:
            raise ValueError(
                f"blocks must have shape (..., out_features, a multiple of {block_bytes} bytes) "
                f"for {spec.name}, got {tuple(blocks.shape)}"
            )
        scales = _scales_of_rows(row_scales, spec, blocks)
        in_features = blocks.shape[-1] // block_bytes * spec.block
        return from_canonical(blocks, scales, spec, in_features, dtype, blocks.device)

    def to_ggml(self) -> Tensor:
        """The uint8 blocks, of shape (..., out_features, bytes a row), as in a GGUF file."""
        if lookup(self.format).is_fpx:
            raise ValueError(f"to_ggml needs a GGML format, and this tensor is {self.format}")
        return self._canonical()

    @property
    def row_scales(self) -> Tensor | None:
        """A copy of the FP32 factor of each row, for a format that has one beside its blocks."""
        return self._scales.clone() if lookup(self.format).has_row_scales else None

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as a plain tensor, in `dtype` or else in this tensor's own."""
        dtype = self.dtype if dtype is None else dtype
        if dtype == torch.float64:  # the formats define their values in FP32
            return self.dequantize(torch.float32).double()
        check_dtype(dtype, "dtype")
        return ops.dequantize(self._packed, self._scales, *self._description, dtype)

    @property
    def format(self) -> str:
        return self._description[0]

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes really held."""
        return self._packed.nbytes + self._scales.nbytes

    def _canonical(self) -> Tensor:
        return ops.unpack(self._packed, *self._description)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantTensor(format={self.format!r}, shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"device='{self.device}')"
        )

    # Tensor's own versions of the following act on the wrapper alone, and would be lost.

    @property
    def data(self) -> Tensor:
        alias: Any = self.detach()
        alias._origin = self
        return alias  # type: ignore[no-any-return]

    @data.setter
    def data(self, other: Tensor) -> None:
        new = HOOKS["new_data"](self, other)

        def take_over() -> None:
            with torch._C.DisableTorchFunctionSubclass():
                Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
            self._packed, self._scales = new._packed, new._scales
            self._description = new._description

        finish(take_over)

    def storage(self) -> Any:
        """safetensors asks for this, and so does transformers' save_pretrained."""
        kind = NotImplementedError if saving_an_adapter() else RuntimeError  # it passes over those
        raise kind(
            "a QuantTensor has no plain storage: save it with torch.save, or give safetensors "
            "torchqkern.to_plain(state_dict)"
        )

    def data_ptr(self) -> int:
        """For the libraries that only compare it, to find tied weights. No floats lie there."""
        if called_from("accelerate.", "peft.", directly=True):
            return self._packed.data_ptr()
        return super().data_ptr()

    def fsdp_pre_all_gather(
        self, mesh: Any, size: Any, stride: Any, module: Any, policy: Any
    ) -> Any:
        return HOOKS["before_gathering"](self, mesh, size, stride, module, policy)

    def fsdp_post_all_gather(self, *args: Any, out: Any = None) -> Any:
        return HOOKS["after_gathering"](self, *args, out=out)

    def share_memory_(self) -> QuantTensor:
        self._packed.share_memory_()
        self._scales.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._packed.is_shared()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self) not in memo and copying_to_train():
            memo[id(self)] = torch.nn.Parameter(self.dequantize())
        if id(self) not in memo:
            with outside_inference_mode():
                copy = QuantTensor(self._packed, self._scales, self._description, self.dtype)
                copy.__dict__.update(deepcopy(self.__dict__, memo))
            memo[id(self)] = copy
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return copyreg.dispatch_table[QuantTensor](self)  # type: ignore[return-value]  # _stored.py's

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["_packed", "_scales"], (self._description, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: tuple[Any, ...], size: Any, stride: Any
    ) -> QuantTensor:
        return QuantTensor(inner["_packed"], inner["_scales"], *context)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in FUNCTION_HANDLERS:
            return FUNCTION_HANDLERS[func](*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        if func in _MAY_UNFREEZE:
            _keep_frozen(args[0])
        return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return HOOKS["dispatch"](func, args, kwargs or {})


_MAY_UNFREEZE = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


def _keep_frozen(weight: QuantTensor) -> None:
    """Warns and does not raise, since Module.requires_grad_() asks this of every parameter."""
    if weight.requires_grad:
        weight.requires_grad = False
        warnings.warn("a QuantTensor is frozen: its requires_grad stays False", stacklevel=3)


def unsupported(what: str, writes: bool = False) -> NotImplementedError:
    advice = "call dequantize() for a plain tensor"
    if writes:
        advice += "; to change a weight, change that tensor and copy_() it back"
    return NotImplementedError(f"QuantTensor does not support {what}: {advice}")


def _as_torch_would(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def _is_weight(tensor: Any) -> bool:
    return type(tensor) is QuantTensor or HOOKS["has_whole_rows"](tensor)


def functional_linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    if _is_weight(weight) and not (isinstance(input, QuantTensor) or isinstance(bias, QuantTensor)):
        parts = weight._packed, weight._scales
        return autograd.linear(input, *parts, bias, *weight._description, None)
    product = _as_torch_would(torch.matmul, input, weight.t())
    return product if bias is None else product + bias


def _functional_embedding(
    input: Tensor, weight: Any, max_norm: float | None = None, **gradient_options: Any
) -> Any:
    """F.embedding's other options shape only the weight's gradient, and there is none."""
    if max_norm is not None:
        raise unsupported("max_norm, which rewrites the weight")
    if not _is_weight(weight):
        return _as_torch_would(F.embedding, input, weight, **gradient_options)
    return autograd.embedding(
        input, weight._packed, weight._scales, *weight._description, weight.dtype
    )


def _is_contiguous(weight: QuantTensor, *args: Any, **kwargs: Any) -> bool:
    """peft saves an adapted head or embedding too, and first makes it contiguous if it is not.

    So its file gets floats, which load into a quantized model or a float one.
    """
    is_contiguous = _as_torch_would(Tensor.is_contiguous, weight, *args, **kwargs)
    return is_contiguous and not saving_an_adapter()


def _contiguous(weight: QuantTensor, *args: Any, **kwargs: Any) -> Any:
    if saving_an_adapter():
        return weight.dequantize()
    return _as_torch_would(Tensor.contiguous, weight, *args, **kwargs)


FUNCTION_HANDLERS.update(
    {
        F.linear: functional_linear,
        F.embedding: _functional_embedding,
        Tensor.is_contiguous: _is_contiguous,
        Tensor.contiguous: _contiguous,
    }
)


def from_canonical(
    data: Tensor,
    scales: Tensor,
    format: Format,
    in_features: int,
    dtype: torch.dtype,
    device: torch.device,
) -> QuantTensor:
    """Copies canonical bytes and scales to `device`, into the layout of its kernels."""
    check_dtype(dtype, "dtype")
    check_device(device)
    with outside_inference_mode():
        packed = ops.pack(data.to(device), format.name, in_features)
        scales = scales.to(device, copy=True, memory_format=torch.contiguous_format)
    return QuantTensor(packed, scales, (format.name, data.shape[-2], in_features), dtype)


def quantize(weight: Tensor, format: str) -> QuantTensor:
    """Quantizes a float `weight` of shape (..., out_features, in_features).

    The work is done on the CPU, and the result is on the weight's device.
    """
    spec = lookup(format)
    check_plain(weight, "weight")
    if not weight.is_meta:  # where it only stands in for a weight that is to be loaded
        spec.check_encoder()
    check_dtype(weight.dtype, "weight")
    if weight.dim() < 2:
        raise ValueError(
            f"weight must have shape (..., out_features, in_features), got {tuple(weight.shape)}"
        )
    spec.check_fits(weight.shape[-1])
    check_device(weight.device)
    source = weight.detach() if weight.is_meta else weight.detach().cpu()
    data, scales = ops.quantize(source, spec.name)
    return from_canonical(data, scales, spec, weight.shape[-1], weight.dtype, weight.device)
