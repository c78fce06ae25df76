"""Run Gluon kernels in Triton's interpreter, which checks their indices and their pipelines.

Layouts change no value, so they are dropped. Asynchronous copies and products take effect only
when they are waited for: reading a slot too early, or refilling it too soon, gives a wrong result.
"""

import sys
from types import SimpleNamespace

import triton.language as tl
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.runtime.interpreter import InterpretedFunction, TensorHandle


def _view(tensor, change):
    data = change(tensor.handle.data)
    return tl.tensor(
        TensorHandle(data, tensor.dtype), tl.block_type(tensor.dtype, list(data.shape))
    )


class Shared:
    def __init__(self, tensor):
        self.tensor = tensor
        self.shape = tensor.shape

    def index(self, i):
        return Shared(_view(self.tensor, lambda data: data[i.__index__()]))

    def slice(self, start, length, dim=0):
        span = (slice(None),) * dim + (slice(start, start + length),)
        return Shared(_view(self.tensor, lambda data: data[span]))

    def permute(self, order):
        return Shared(_view(self.tensor, lambda data: data.transpose(order)))

    def load(self, layout):
        return _view(self.tensor, lambda data: data.copy())

    def store(self, value):
        self.tensor.handle.data[...] = value.handle.data

    def _keep_alive(self):
        pass


class Language:
    def __getattr__(self, name):
        return (lambda *args, **kwargs: None) if name.endswith("Layout") else getattr(tl, name)

    def num_warps(self):
        return 4

    def arange(self, start, end, layout=None):
        return tl.arange(start, end)

    def zeros(self, shape, dtype, layout=None):
        return tl.zeros(shape, dtype)

    def convert_layout(self, value, layout, assert_trivial=False):
        return value

    def allocate_shared_memory(self, dtype, shape, layout):
        if len(shape) == 1:
            return Shared(tl.full(shape, 77, dtype))
        slots = [Shared(tl.full(shape[1:], 77, dtype)) for _ in range(shape[0])]
        return SimpleNamespace(index=lambda i: slots[i.__index__()], _keep_alive=lambda: None)


class Copies:
    def __init__(self):
        self._groups, self._open = [], []

    def async_copy_global_to_shared(self, target, pointers, mask=None, **hints):
        value = tl.load(pointers) if mask is None else tl.load(pointers, mask, 0.0)
        target.tensor.handle.data[...] = 77  # the old contents may be gone at once
        self._open.append((target, value))

    def commit_group(self):
        self._groups.append(self._open)
        self._open = []

    def wait_group(self, outstanding):
        while len(self._groups) > outstanding:
            for target, value in self._groups.pop(0):
                target.store(value)


class Hopper:
    def __init__(self):
        self.async_copy, self._products = Copies(), []

    def warpgroup_mma_init(self, acc):
        return acc

    def warpgroup_mma(self, a, b, acc, is_async):
        self._products.append((a, b, acc))
        return acc

    def warpgroup_mma_wait(self, outstanding, deps):
        while len(self._products) > outstanding:
            a, b, acc = self._products.pop(0)
            acc.handle.data[...] = tl.dot(a, b.load(None), acc).handle.data
        return deps[0]

    def fence_async_shared(self):
        pass


class Ampere:
    def __init__(self):
        self.async_copy = Copies()

    def mma_v2(self, a, b, acc):
        return tl.dot(a, b, acc)


def install(monkeypatch):
    monkeypatch.setattr(tl.block_type, "layout", None, raising=False)
    stand_ins = {"gl": Language(), "hopper": Hopper(), "ampere": Ampere()}
    for name, module in list(sys.modules.items()):
        if name.startswith("tokenjet.kernels."):
            for attribute, value in list(vars(module).items()):
                if isinstance(value, GluonJITFunction):
                    monkeypatch.setattr(module, attribute, InterpretedFunction(value.fn))
                elif attribute in stand_ins:
                    monkeypatch.setattr(module, attribute, stand_ins[attribute])
