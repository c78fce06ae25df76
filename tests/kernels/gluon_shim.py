"""Run Gluon kernels in Triton's interpreter, which checks their indices and their pipelines.

Layouts change no value, so they are dropped. Asynchronous copies and products take effect only
when they are waited for: reading a slot too early, or refilling it too soon, gives a wrong result.
Warp groups are threads, each of which runs until a barrier stops it.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.runtime.interpreter import InterpretedFunction, TensorHandle

_RUNNING = threading.Condition()  # held by the one warp group that runs
_GROUP = threading.local()


def _view(tensor, change):
    data = change(tensor.handle.data)
    return tl.tensor(
        TensorHandle(data, tensor.dtype), tl.block_type(tensor.dtype, list(data.shape))
    )


class Shared:
    def __init__(self, tensor):
        self.tensor = tensor
        self.shape, self.dtype = tensor.shape, tensor.dtype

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
        self.tensor.handle.data[...] = value.handle.data.view(self.tensor.handle.data.dtype)

    def _reinterpret(self, dtype, shape, layout):
        return self

    def _keep_alive(self):
        pass


class Barrier:
    def init(self, count):
        self.count, self.arrived = count, 0

    def arrive(self, count=1, pred=True):
        self.arrived += count * bool(pred)
        _RUNNING.notify_all()

    def expect(self, size):
        self.awaited = size

    def deliver(self, size):
        self.awaited -= size
        self.arrive(self.awaited == 0)

    def wait(self, phase):
        parity = phase.__index__()
        assert _RUNNING.wait_for(lambda: self.arrived // self.count % 2 != parity, 60), "deadlock"


def _warp_group(group, warps):
    _GROUP.warps = warps
    with _RUNNING:
        group[0](*group[1])


def _copy_tile(tiles, at, barrier, target):
    """As the bulk copy engine does, with zeros for what lies outside the tensor."""
    into = target.tensor.handle.data
    spans = (slice(i := at.__index__(), i + n) for at, n in zip(at, tiles.block_shape, strict=True))
    found = tiles.base[tuple(spans)].view(torch.uint8).numpy().view(into.dtype)
    missing = [(0, n - own) for n, own in zip(tiles.block_shape, found.shape, strict=True)]
    into[...] = np.pad(found, missing).reshape(into.shape)
    barrier.deliver(into.nbytes)


class Language:
    def __getattr__(self, name):
        return (lambda *args, **kwargs: None) if name.endswith("Layout") else getattr(tl, name)

    def warp_specialize(self, groups, warps, registers):
        with ThreadPoolExecutor(len(groups)) as pool:
            list(pool.map(_warp_group, groups, [4, *warps]))

    def thread_barrier(self):
        pass

    def num_warps(self):
        return 4

    def arange(self, start, end, layout=None):
        return tl.arange(start, end)

    def to_tensor(self, value):
        return value if isinstance(value, tl.tensor) else tl.full((), value, tl.float32)

    def zeros(self, shape, dtype, layout=None):
        return tl.zeros(shape, dtype)

    def convert_layout(self, value, layout, assert_trivial=False):
        return value

    def allocate_shared_memory(self, dtype, shape, layout):
        if len(shape) == 1:
            return Shared(tl.full(shape, 77, dtype))
        slots = [
            Barrier() if layout is Barrier else Shared(tl.full(shape[1:], 77, dtype))
            for _ in range(shape[0])
        ]
        return SimpleNamespace(
            index=lambda i: slots[i.__index__()], shape=shape, dtype=dtype, _keep_alive=lambda: None
        )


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

    def mbarrier_arrive(self, barrier, increment_count):
        self.commit_group()
        self.wait_group(0)
        barrier.arrive(32 * _GROUP.warps)

    def wait_group(self, outstanding):
        while len(self._groups) > outstanding:
            for target, value in self._groups.pop(0):
                target.store(value)


class Hopper(threading.local):
    mbarrier = SimpleNamespace(**vars(Barrier), MBarrierLayout=lambda: Barrier)
    tma = SimpleNamespace(async_copy_global_to_shared=_copy_tile)

    def __init__(self):
        self.async_copy, self._products = Copies(), []

    def warpgroup_mma_init(self, acc):
        return acc

    def warpgroup_mma(self, a, b, acc, is_async, use_acc=True):
        self._products.append((a, b, acc, use_acc))
        return acc

    def warpgroup_mma_wait(self, outstanding, deps):
        while len(self._products) > outstanding:
            a, b, acc, use_acc = self._products.pop(0)
            a = a.load(None) if isinstance(a, Shared) else a
            acc.handle.data[...] = tl.dot(a, b.load(None), acc if use_acc else None).handle.data
        return deps if len(deps) > 1 else deps[0]

    def fence_async_shared(self):
        pass


class Ampere:
    def __init__(self):
        self.async_copy = Copies()

    def mma_v2(self, a, b, acc):
        return tl.dot(a, b, acc)


def install(monkeypatch):
    monkeypatch.setattr(tl.block_type, "layout", SimpleNamespace(parent=None), raising=False)
    stand_ins = {"gl": Language(), "hopper": Hopper(), "ampere": Ampere()}
    for name, module in list(sys.modules.items()):
        if name.startswith("tokenjet.kernels."):
            for attribute, value in list(vars(module).items()):
                if isinstance(value, GluonJITFunction):
                    monkeypatch.setattr(module, attribute, InterpretedFunction(value.fn))
                elif attribute in stand_ins:
                    monkeypatch.setattr(module, attribute, stand_ins[attribute])
