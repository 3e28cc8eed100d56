"""A fake CUDA device: tensors report cuda:0 and compute on the CPU, and kernel launches and host syncs are counted.

Values are real, CUDA's autocast rules apply, and mixing devices raises. A graph replays the captured operations on the
same tensors, and a sync during capture raises. Real kernels, their speed, memory, streams and NCCL are not modelled.
The library built from hooks.cpp must be loaded first.
"""

import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten, CUDA, CPU = torch.ops.aten, torch.device("cuda", 0), torch.device("cpu")
# These wait for the device, to read a value or a status.
SYNCHRONIZING_OPS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select}
SYNCHRONIZING_OPS |= {aten._linalg_check_errors, aten.cholesky_inverse, aten._linalg_eigh, aten.linalg_eigh}
INDEXING_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
MATMUL_OPS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm}
H100 = SimpleNamespace(name="fake H100", total_memory=80 * 2**30)
STUB_RETURN_VALUES = {
    "_lazy_init": None,
    "is_available": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "get_device_properties": H100,
    "max_memory_reserved": 0,
    "graph_pool_handle": None,
    "synchronize": None,
    "current_stream": SimpleNamespace(wait_stream=lambda _: None),
    "Stream": SimpleNamespace(wait_stream=lambda _: None),
    "stream": nullcontext(),
}


@dataclass
class OperationCounts:
    kernels: int = 0
    syncs: Counter = field(default_factory=Counter)  # by call site in the package
    tf32_products: Counter = field(default_factory=Counter)  # likewise


COUNTS = OperationCounts()
_pinned_storages = {}  # storages by address, held so that no address is used again


class FakeCudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=CUDA, **layout)
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"Cuda({self.host})"

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy.__dict__.update({name: value for name, value in self.__dict__.items() if name != "host"})
        return copy

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


class FakeGraph:
    capturing = None  # the graph that is being captured

    def __init__(self):
        self.operations = []

    @contextmanager
    def capture(self, *_, **__):
        with mock.patch.object(FakeGraph, "capturing", self):
            yield

    def add_operation(self, func, args, kwargs, result):
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            self.operations.append(tree_map_only(torch.Tensor, torch.detach, (func, args, kwargs, result)))

    def replay(self):
        COUNTS.kernels += 1
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            for func, args, kwargs, result in self.operations:
                for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    if old is not None and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def _pin_memory(tensor):
    copy = tensor.clone()
    _pinned_storages[copy.untyped_storage().data_ptr()] = copy.untyped_storage()
    return copy


def _dispatch(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    op, from_gpu = func.overloadpacket, any(isinstance(tensor, FakeCudaTensor) for tensor in tensors)
    target = kwargs.get("device") or next((a for a in args if isinstance(a, torch.device)), None)
    to_gpu = from_gpu if target is None else target.type == "cuda"
    if not from_gpu and not to_gpu:
        return func(*args, **kwargs)
    composite = torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd")
    if composite and op not in SYNCHRONIZING_OPS and op is not aten.to:
        with _DispatchMode():  # inference mode skips this step
            return func.decompose(*args, **kwargs)
    if _requires_sync(op, args, kwargs, tensors, from_gpu, to_gpu):
        if FakeGraph.capturing:
            raise RuntimeError(f"{op} at {_get_call_site()}: operation not permitted when stream is capturing")
        COUNTS.syncs[_get_call_site()] += 1
    COUNTS.kernels += not (func.is_view or "empty" in op.__name__ or op in (aten._unsafe_view, aten.detach))
    if op in MATMUL_OPS and tensors[0].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        COUNTS.tf32_products[_get_call_site()] += 1
    on_host = tree_map_only((FakeCudaTensor, torch.device), lambda value: getattr(value, "host", CPU), (args, kwargs))
    with torch._C._DisableAutocast():
        result = func(*on_host[0], **on_host[1])
    if FakeGraph.capturing:
        FakeGraph.capturing.add_operation(func, *on_host, result)
    return _wrap_result(func, args, kwargs, result, to_gpu)


def _requires_sync(op, args, kwargs, tensors, from_gpu, to_gpu):
    """Whether the host would wait for the device. Only a non-blocking copy from pinned memory crosses for free."""
    if op in (aten._to_copy, aten.to):
        pinned = not from_gpu and args[0].untyped_storage().data_ptr() in _pinned_storages
        return from_gpu != to_gpu and not (pinned and kwargs.get("non_blocking"))
    if op is aten.copy_:
        return isinstance(args[0], FakeCudaTensor) != isinstance(args[1], FakeCudaTensor)
    mixed = from_gpu and any(not isinstance(tensor, FakeCudaTensor) and tensor.dim() for tensor in tensors)
    if op in INDEXING_OPS and isinstance(args[0], FakeCudaTensor):
        return mixed or any(index is not None and index.dtype == torch.bool for index in args[1])
    if mixed:
        raise RuntimeError(f"{op}: expected all tensors on one device, found cuda:0 and cpu")
    return op in SYNCHRONIZING_OPS


def _wrap_result(func, args, kwargs, result, to_gpu):
    if func._schema.is_mutable and func._schema.returns and func._schema.returns[0].alias_info:
        mutated = kwargs.get("out", args[0])
        reshaped = isinstance(mutated, FakeCudaTensor) and torch.Tag.inplace_view in func.tags
        return return_and_correct_aliasing(func, args, kwargs, mutated) if reshaped else mutated
    if not to_gpu:
        return result.clone() if func.overloadpacket is aten.to else result
    if func.is_view and isinstance(args[0], FakeCudaTensor) and not args[0].is_inference():
        with torch.inference_mode(False):
            return tree_map_only(torch.Tensor, FakeCudaTensor, result)
    return tree_map_only(torch.Tensor, FakeCudaTensor, result)


def _get_call_site():
    frames = ((frame.f_globals.get("__name__", ""), line) for frame, line in traceback.walk_stack(None))
    return next((f"{module}:{line}" for module, line in frames if module.startswith("survpfn.")), "elsewhere")


class _DispatchMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


class _FunctionMode(TorchFunctionMode):
    """Tensors made from Python data are copied below the dispatcher, so build them on the host and move them."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.to:
            args = tuple(CUDA if _is_cuda_device(value) else value for value in args)
        if func is torch.Tensor.new_tensor and isinstance(args[0], FakeCudaTensor):
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(CUDA)
        if func in (torch.tensor, torch.as_tensor) and _is_cuda_device(kwargs.get("device")):
            return func(*args, **kwargs | {"device": None}).to(CUDA)
        if func is torch.Tensor.__getitem__ and isinstance(args[0], FakeCudaTensor) and isinstance(args[1], tuple):
            args = (args[0], tuple(torch.tensor(index) if isinstance(index, list) else index for index in args[1]))
        if func is torch.nn.functional.scaled_dot_product_attention and isinstance(args[0], FakeCudaTensor):
            return _compute_attention(*args, **kwargs)
        return func(*args, **kwargs)


def _compute_attention(query, key, value, mask=None):
    """Attention by its definition. A CUDA build of torch would query the real device to select a kernel."""
    scores = query @ key.mT * query.shape[-1] ** -0.5
    return (scores if mask is None else scores.masked_fill(~mask, -1e4)).softmax(-1) @ value


def _is_cuda_device(value):
    return isinstance(value, str | torch.device) and torch.device(value).type == "cuda"


@contextmanager
def use_fake_cuda():
    with ExitStack() as stack:
        for name, value in STUB_RETURN_VALUES.items():
            stack.enter_context(mock.patch(f"torch.cuda.{name}", lambda *_, value=value, **__: value))
        stack.enter_context(mock.patch.multiple("torch.cuda", CUDAGraph=FakeGraph, graph=FakeGraph.capture))
        stack.enter_context(mock.patch("torch.Tensor.pin_memory", _pin_memory))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        torch.__future__.set_overwrite_module_params_on_conversion(True)
        stack.callback(torch.__future__.set_overwrite_module_params_on_conversion, False)
        stack.enter_context(_FunctionMode())
        stack.enter_context(_DispatchMode())
        yield
