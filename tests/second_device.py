"""Emulates a second device, "gpu", on a CPU: real values, with CUDA's rules on mixing devices.

It raises where CUDA would, and divides by a Python number as CUDA does. It has no autocast, TF32
or real kernels. Importing it changes global state through a private interface of torch 2.13, so it
needs its own process: `python -m tests.second_device` runs `tests.device_checks` on it.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests import device_checks

_setup_privateuseone_for_python_backend("gpu")
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_overwrite_module_params_on_conversion(True)
DEVICE, aten = torch.device("gpu", 0), torch.ops.aten
INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
SYNCHRONISING_OPERATORS = {aten._local_scalar_dense, aten.nonzero, aten.isin, aten.masked_select}
TRANSFERS = []  # the operators for which CUDA's host would wait or copy


@contextmanager
def record_transfers():
    TRANSFERS.clear()
    yield TRANSFERS


class DeviceTensor(torch.Tensor):
    """Reports `DEVICE`, and keeps its values in `cpu_tensor`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        layout = cpu_tensor.shape, cpu_tensor.stride(), cpu_tensor.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(
            cls, *layout, dtype=cpu_tensor.dtype, device=DEVICE
        )
        self.cpu_tensor = cpu_tensor
        return self

    def __repr__(self):
        return f"gpu:{self.cpu_tensor}"

    def __format__(self, spec):
        return format(self.cpu_tensor, spec)

    def __deepcopy__(self, memo):
        clone = DeviceTensor(self.cpu_tensor.clone()).requires_grad_(self.requires_grad)
        clone._is_param = getattr(self, "_is_param", False)
        return memo.setdefault(id(self), clone)

    def tolist(self):
        return self.cpu_tensor.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return dispatch_operator(function, args, kwargs or {})


class SecondDeviceMode(TorchDispatchMode):
    """Also intercepts the operators that create a tensor on `DEVICE` from none."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return dispatch_operator(function, args, kwargs or {})


class ListConversionMode(TorchFunctionMode):
    """Creates tensors from Python data on the CPU first, since torch bypasses dispatch modes."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor:
            kwargs = {"dtype": args[0].dtype, "device": args[0].device} | kwargs
            function, args = torch.tensor, args[1:]
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") is not None:
            return function(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        return function(*args, **kwargs)


def check_same_device(function, args, kwargs, tensors):
    """Raise as CUDA does for CPU operands, except scalars and indices, and for CPU generators."""
    operands = [args[0], *args[2:3]] if function.overloadpacket in INDEXING_OPERATORS else tensors
    has_cpu_operand = any(not isinstance(x, DeviceTensor) and x.ndim for x in operands)
    if (has_cpu_operand and kwargs.get("device") is None) or kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected all tensors to be on the same device: {function}")


def run_on_cpu(function, args, kwargs):
    """Compute `function` on the underlying CPU tensors, with CUDA's scalar division."""
    args, kwargs = tree_map(
        lambda x: x.cpu_tensor if isinstance(x, DeviceTensor) else x, (args, kwargs)
    )
    if kwargs.get("device") is not None:
        kwargs["device"] = torch.device("cpu")
    if function in (aten.div.Tensor, aten.div_.Tensor) and isinstance(args[1], int | float):
        multiply = aten.mul.Tensor if function is aten.div.Tensor else aten.mul_.Tensor
        return multiply(args[0], 1 / args[1])  # as BinaryDivTrueKernel.cu does
    if function.overloadpacket is aten.convolution_overrideable:
        return aten.convolution.default(*args, **kwargs)
    if function.overloadpacket is aten.convolution_backward_overrideable:
        return aten.convolution_backward.default(*args[:3], [len(args[2])], *args[3:], **kwargs)
    return function(*args, **kwargs)


def dispatch_operator(function, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    wrappers = {id(x.cpu_tensor): x for x in tensors if isinstance(x, DeviceTensor)}
    device, operator = kwargs.get("device"), function.overloadpacket
    is_result_on_device = bool(wrappers) if device is None else torch.device(device).type == "gpu"
    if not (wrappers or is_result_on_device):
        return function(*args, **kwargs)
    is_composite = function._can_decompose() and function.has_kernel_for_dispatch_key(
        "CompositeImplicitAutograd"
    )
    if is_composite and operator is not aten.native_batch_norm:
        with SecondDeviceMode():
            return function.decompose(*args, **kwargs)
    is_masked = operator in INDEXING_OPERATORS and any(x.dtype == torch.bool for x in tensors[1:])
    is_copied = device is not None and tensors and bool(wrappers) != is_result_on_device
    if operator in SYNCHRONISING_OPERATORS or is_masked or is_copied:
        TRANSFERS.append(operator)
    if operator is aten.copy_:
        run_on_cpu(function, args, kwargs)
        return args[0]
    check_same_device(function, args, kwargs, tensors)
    result = run_on_cpu(function, args, kwargs)
    if torch.Tag.inplace_view in function.tags:
        with no_dispatch():
            return return_and_correct_aliasing(function, args, kwargs, args[0])

    def wrap_output(output):
        if not (is_result_on_device and isinstance(output, torch.Tensor)):
            return output
        is_input = id(output) in wrappers and function._schema.is_mutable
        return wrappers[id(output)] if is_input else DeviceTensor(output)

    return tree_map(wrap_output, result)


if __name__ == "__main__":
    with ListConversionMode(), SecondDeviceMode():
        device_checks.run_all_checks(DEVICE)
        for name in device_checks.STEP_LOOP_ATTACKS:
            device_checks.check_step_loop_does_not_wait(name, DEVICE, record_transfers)
