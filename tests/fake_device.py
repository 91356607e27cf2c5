"""A Torch device with an accelerator's rules, whose memory is really the host's.

NumPy cannot read its tensors, and they mix with CPU tensors only where those are single numbers or
indices. `state.waits` lists what would make the host wait for a real device. Importing this
registers the device for the whole process, so only a subprocess should.
"""

from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
DEVICE = torch.device("pretend", 0)
state = SimpleNamespace(has_doubles=True, waits=[])

TAKE_CPU_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
ANSWER_THE_HOST = {"_local_scalar_dense", "nonzero", "equal", "_linalg_check_errors"}
# These call `_linalg_check_errors` from within, where a tensor subclass cannot see it.
CHECK_THEIR_RESULT = {"_linalg_eigh", "_linalg_svd"}


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, memory):
        if memory.dtype == torch.float64 and not state.has_doubles:
            raise TypeError("float64 is not supported on this device.")
        layout = memory.shape, memory.stride(), memory.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=memory.dtype, device=DEVICE)
        tensor.memory = memory
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.memory})"

    def __deepcopy__(self, memo):
        return DeviceTensor(self.memory.clone()).requires_grad_(self.requires_grad)

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError("Copy the tensor to the host before converting it to NumPy.")

    def tolist(self):
        return self.numpy(force=True).tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        name, options, strays = operation._opname, options or {}, []

        def unwrap(value):
            if isinstance(value, DeviceTensor):
                return value.memory
            if isinstance(value, list | tuple):
                return [*map(unwrap, value)]
            if isinstance(value, torch.Tensor) and value.ndim:
                strays.append(value)
            return torch.device("cpu") if isinstance(value, torch.device) else value

        plain = unwrap(arguments), {key: unwrap(value) for key, value in options.items()}
        leaves = (options.get("device") or DEVICE).type == "cpu"
        if name == "copy_":
            if strays or arguments[0].is_cpu:
                state.waits.append("read-back" if arguments[0].is_cpu else "upload")
        elif name in TAKE_CPU_INDICES and not arguments[0].is_cpu:
            state.waits += [
                "upload" for index in arguments[1] if index is not None and index.is_cpu
            ]
            if len(arguments) > 2 and any(stray is arguments[2] for stray in strays):
                raise RuntimeError(f"{name} got its values on the CPU.")
        elif strays:
            raise RuntimeError(f"{name} got tensors on both {DEVICE} and the CPU.")
        if (leaves and name == "_to_copy") or name in ANSWER_THE_HOST | CHECK_THEIR_RESULT:
            state.waits.append("read-back")

        result = operation(*plain[0], **plain[1])
        if name.endswith("_") and not name.endswith("__"):
            return arguments[0]
        if "out" in options:
            return options["out"]
        if leaves:
            return result
        if isinstance(result, list | tuple):
            return type(result)(_wrap(operation, arguments, item) for item in result)
        return _wrap(operation, arguments, result)


def _wrap(operation, arguments, result):
    if not isinstance(result, torch.Tensor):
        return result
    tensor = DeviceTensor(result)
    if operation.is_view:  # it must be seen to share its source's storage
        torch._functionalize_unsafe_set(tensor, arguments[0])
    return tensor


def _factory(operation):
    def make(*arguments, **options):
        return DeviceTensor(operation(*arguments, **options | {"device": torch.device("cpu")}))

    return make


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(values, device=...)` comes here, and not through the subclass."""
    state.waits.append("upload")
    target.memory.copy_(source)
    return target


_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("_copy_from", _copy_from, "PrivateUse1")
for _name in ("empty.memory_format", "empty_strided", "arange", "arange.start_step", "eye"):
    _packet, _, _overload = _name.partition(".")
    _operation = getattr(getattr(torch.ops.aten, _packet), _overload or "default")
    _kernels.impl(_name, _factory(_operation), "PrivateUse1")
