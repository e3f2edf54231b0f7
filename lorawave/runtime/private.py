"""Torch's private names, each with a public way to the same result. Only speed depends on them."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from lorawave.dsl.errors import KernelError, author_location

T = TypeVar("T")


def _find(path: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return otherwise


def _maybe() -> bool:
    """The answer to a question whose yes only leads to a slower path."""
    return True


# Calls that repeat

_guards = _find("torch._C._dynamo.guards:TensorGuards")


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that passes only distinct tensors of these types, dtypes, devices and layouts."""
    if _guards is None:
        return lambda *_: False
    return _guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def allocator(like: Tensor) -> Callable[[], Tensor]:
    """Of tensors like this one. On a GPU, its device must be the current one."""
    layout = tuple(like.shape), like.stride()
    if empty := _ALLOCATORS.get(like.device.type):
        return functools.partial(empty, *layout, like.dtype)
    return functools.partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)


_ALLOCATORS = {x: _find(f"torch._C._dynamo.guards:_empty_strided_{x}") for x in ("cpu", "cuda")}

increment_versions: Callable[[Sequence[Tensor]], None] = _find(
    "torch._C:_increment_version", torch.autograd.graph.increment_version
)

zero_all: Callable[[list[Tensor]], Any] = _find(
    "torch:_foreach_zero_", lambda tensors: [x.zero_() for x in tensors]
)

_storage_users = _find("torch._C:_storage_Use_Count")


def is_sole_user(tensor: Tensor) -> bool:
    """Whether surely no other tensor has its memory. The storage's Python object counts too."""
    storage = tensor.untyped_storage()
    return _storage_users is not None and _storage_users(storage._cdata) == 2


def _dict_version() -> Any:
    """It rests on CPython's notices of changes, which some releases omit for attributes."""
    version, module = _find("torch._C._dynamo.guards:dict_version", id), torch.nn.Module()
    return version if version(vars(module)) != version(vars(module.eval())) else None


dict_version = _dict_version()  # Gives a number that changes whenever a dict does, or is None.


# GPUs

current_stream: Callable[[int], int] = _find(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)

keep_busy: Callable[[int], Any] = _find(  # The current stream, for about so many cycles.
    "torch.cuda:_sleep", lambda cycles: torch.zeros(1, device="cuda").expand(256 * cycles).sum()
)

_precision = _find(
    "torch._C:_get_fp32_precision_getter", lambda *_: torch.backends.cuda.matmul.fp32_precision
)
matmul_precision: Callable[[], str] = functools.partial(_precision, "cuda", "matmul")


def _exchange_device(index: int) -> int:
    previous = torch.cuda.current_device()
    torch.cuda.set_device(index)
    return previous


_enter_device = _find("torch.cuda:_exchange_device", _exchange_device)
_leave_device = _find("torch.cuda:_maybe_exchange_device", _exchange_device)


def on_device(device: torch.device, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, during which this GPU is the current one."""
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return function

    def call(*arguments: Any) -> Any:
        previous = _enter_device(device.index)
        try:
            return function(*arguments)
        finally:
            _leave_device(previous)

    return call


# Modes, transforms and tracers

any_autocast: Callable[[], bool] = _find("torch._C:_is_any_autocast_enabled", _maybe)
_functorch = _find("torch._C:_are_functorch_transforms_active", _maybe)
_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", _maybe)
_function_modes = _find("torch._C:_is_torch_function_mode_enabled", _maybe)
function_modes: Callable[[], list[Any]] = _find(
    "torch.overrides:_get_current_function_mode_stack", list
)
_jit_tracing = _find("torch._C:_is_tracing", _maybe)
_dynamo = _find("torch._C._dynamo.eval_frame:get_eval_frame_callback", _maybe)
profiling = _find("torch.autograd:_profiler_enabled", _maybe)
backward_pass = _find("torch._C:_current_graph_task_id", lambda: -1)  # Its number, or -1.
_is_zero = _find("torch:Tensor._is_zerotensor", lambda _: False)
_custom_ops = _find("torch._library.custom_ops:OPDEFS", {})
_functorch_config = _find("torch._functorch.config")
without_function_modes = _find("torch._C:DisableTorchFunction", contextlib.nullcontext)


def transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation may be at work."""
    return _functorch() or getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def watched() -> bool:
    """Whether a mode, a transform, a tracer or a profiler may expect to see an operator itself."""
    return bool(
        _dispatch_modes()
        or _function_modes()
        or _jit_tracing()
        or _dynamo()
        or profiling()
        or transformed()
    )


def is_dense_type(kind: type) -> bool:
    """A subclass that takes over torch's ops, as DTensor and FakeTensor do, has no such memory."""
    return issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def holds_its_values(tensor: Tensor) -> bool:
    """Whether its elements lie in its own memory, as its strides say. On `meta` they count so."""
    return is_dense_type(type(tensor)) and not (
        tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg() or _is_zero(tensor)
    )


# A tensor subclass without memory. Unlike the rest, these have no public equal.

without_subclasses = _find("torch._C:DisableTorchFunctionSubclass")
_refuse_pointer = _find("torch._C:_set_throw_on_mutable_data_ptr", lambda _: None)


def without_memory(kind: type[T], like: Tensor, device: torch.device) -> T:
    """With `like`'s layout. Native code that asks for its address gets an error, and not null."""
    layout = like.shape, like.stride(), like.storage_offset()
    made: Any = Tensor._make_wrapper_subclass(kind, *layout, dtype=like.dtype, device=device)  # type: ignore[type-var]
    _refuse_pointer(made)
    return made


def reshape_like(tensor: Tensor, like: Tensor) -> None:
    """Gives such a tensor another layout, in place."""
    with torch._C._DisableTorchDispatch():
        tensor.as_strided_(like.shape, like.stride(), like.storage_offset())


def versions(tensors: Iterable[Tensor | None]) -> list[int]:
    """Each rises when its tensor is changed in place."""
    return [x._version for x in tensors if x is not None and not x.is_inference()]


def unobserved(function: Callable[[], T]) -> T:
    """Calls it on real tensors, even while the caller is traced. Modes belong to their thread."""
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(function).result()
        except KernelError as error:
            error.location = error.location or author_location()
            raise


def custom_op_body(op: Any) -> Callable[..., Any] | None:
    """The function that `torch.library.custom_op` decorated, if that is where `op` came from."""
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        return _custom_ops[op.name()]._init_fn
    return None


def recomputes_everything() -> bool:
    """Whether `torch.compile` may repeat even random ops in the backward pass."""
    return getattr(_functorch_config, "activation_memory_budget", 0) == 0


def without_guards(values: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """Inside it, a branch on these values' symbolic sizes costs `torch.compile` no recompile."""
    for value in values:
        for size in getattr(value, "shape", [value]):
            with contextlib.suppress(AttributeError):
                return size.node.shape_env.suppress_guards()
    return contextlib.nullcontext()
