"""Stands in for a GPU with the meta device, and records what would fail or block on a real one.

Meta tensors have no values, so an operator that reads values runs on ones, or on `False` for a scalar condition.
"""

import sys
import traceback
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import auxbench
from auxbench.model.features.batches import VALUES_PER_BATCH
from auxbench.model.features.extractor import PIXELS_PER_BATCH
from auxbench.model.nn.device import Device

META = torch.device("meta")
PACKAGE_DIRECTORY = Path(auxbench.__file__).parent / "model"
aten = torch.ops.aten
INDEXING_OPERATORS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


def use_meta_device(monkeypatch):
    """Makes every `Device` the meta device."""

    def initialize_device(self, name=None):
        self.torch, self.is_cuda, self.bfloat16, self.precision = META, False, False, "float32"

    monkeypatch.setattr(Device, "__init__", initialize_device)
    monkeypatch.setattr(Device, "autocast", lambda self: nullcontext())
    monkeypatch.setattr(Device, "to_device", lambda self, tensor: tensor.to(META, non_blocking=True))
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda parameter: None)
    for limits in (PIXELS_PER_BATCH, VALUES_PER_BATCH):
        monkeypatch.setitem(limits, "meta", limits["cpu"] * 8)


class DeviceMonitor(TorchDispatchMode):
    """Raises `AssertionError` for an operator that mixes host and device tensors.

    Attributes:
        synchronizations: `file:function` of each caller that made the host wait, during one of `hot_functions` if any.
    """

    def __init__(self, *hot_functions):
        super().__init__()
        self.synchronizations, self._hot_code = set(), {function.__code__ for function in hot_functions}
        self._literal_monitor = _LiteralMonitor(self._record_synchronization)

    def __enter__(self):
        self._literal_monitor.__enter__()
        return super().__enter__()

    def __exit__(self, *details):
        super().__exit__(*details)
        self._literal_monitor.__exit__(*details)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, operator = kwargs or {}, func.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if operator is aten._to_copy and args[0].is_meta != ((kwargs.get("device") or args[0].device) == META):
            if args[0].is_meta or not kwargs.get("non_blocking"):
                self._record_synchronization()
            return func(_make_host_tensor(args[0]) if args[0].is_meta else args[0], **kwargs)
        if not any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        if any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            assert operator is aten.copy_, f"{func} has both host and device tensors"
            self._record_synchronization()
        if operator is aten._linalg_check_errors:
            return self._record_synchronization()
        if _reads_values(func, args):
            self._record_synchronization()
            host_args, host_kwargs = tree_map_only(torch.Tensor, _make_host_tensor, (args, kwargs))
            result = func(*host_args, **host_kwargs)
            return args[0] if func._schema.is_mutable else tree_map_only(torch.Tensor, lambda x: x.to(META), result)
        return func(*args, **kwargs)

    def _record_synchronization(self):
        stack = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
        if not self._hot_code or self._hot_code.intersection(stack):
            code = next((code for code in stack if Path(code.co_filename).is_relative_to(PACKAGE_DIRECTORY)), stack[-1])
            self.synchronizations.add(f"{Path(code.co_filename).name}:{code.co_qualname.partition('.<')[0]}")


class _LiteralMonitor(TorchFunctionMode):
    """Finds the blocking copies of Python values to the device, which the dispatcher does not see."""

    def __init__(self, record_synchronization):
        super().__init__()
        self._record_synchronization = record_synchronization

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if (
            func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
            and result.is_meta
            and result is not args[0]
        ):
            self._record_synchronization()
        return result


def _reads_values(func, args):
    if func.overloadpacket in INDEXING_OPERATORS:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(func.tags)


def _make_host_tensor(tensor):
    return torch.full(tensor.shape, tensor.dtype != torch.bool or tensor.ndim > 0, dtype=tensor.dtype)
