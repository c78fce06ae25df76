"""Address ranges that stay reserved while the memory behind them comes and goes."""

import ctypes
import mmap
import weakref
from abc import ABC, abstractmethod
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import cast

import torch
from torch import Tensor

from tokenjet.core.errors import EngineError
from tokenjet.kernels.launch import cdiv

_PINNED = _ON_DEVICE = 1
_READ_WRITE = 3
_OUT_OF_MEMORY = 2
_NO_FLAGS = c_uint64(0)


class Region(ABC):
    """It starts with no memory, and its addresses last as long as it does."""

    address: int
    size: int
    device: torch.device

    @staticmethod
    def reserve(size: int, device: torch.device) -> "Region":
        return (_CudaRegion if device.type == "cuda" else _HostRegion)(size, device)

    @abstractmethod
    def map(self) -> None:
        """Put zeroed memory behind it. Raises `torch.OutOfMemoryError` if there is too little."""

    @abstractmethod
    def unmap(self) -> None:
        """Give the memory back, if it has any."""

    def storage(self, offset: int, size: int) -> torch.UntypedStorage:
        """It owns nothing, and may be made while there is no memory."""
        borrow = torch._C._construct_storage_from_data_pointer
        return cast(torch.UntypedStorage, borrow(self.address + offset, self.device, size))

    def as_bytes(self, offset: int = 0, size: int | None = None) -> Tensor:
        size = self.size if size is None else size
        tensor = torch.empty(0, dtype=torch.uint8, device=self.device)
        return tensor.set_(self.storage(offset, size), 0, (size,), (1,))


class _HostRegion(Region):
    """The operating system supplies a page when it is first touched."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        self.size, self.device = size, device

    def map(self) -> None:
        pass

    def unmap(self) -> None:
        self._pages.madvise(mmap.MADV_DONTNEED)


class _Properties(ctypes.Structure):
    """CUmemAllocationProp."""

    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location_id", c_int),
        ("win32_metadata", c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):
    """CUmemAccessDesc."""

    _fields_ = (("location_type", c_int), ("location_id", c_int), ("flags", c_int))


class _CudaRegion(Region):
    def __init__(self, size: int, device: torch.device) -> None:
        self._mapping = mapping = _Mapping(size, device)
        self.address, self.size, self.device = mapping.address.value, size, device
        weakref.finalize(self, mapping.free).atexit = False

    def map(self) -> None:
        self._mapping.map()
        self.as_bytes().zero_()

    def unmap(self) -> None:
        self._mapping.unmap()


class _Mapping:
    """CUDA's virtual memory calls. PyTorch's allocator knows nothing of this memory."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._driver, self._device, self._mapped = ctypes.CDLL("libcuda.so.1"), device, False
        self._properties = _Properties(_PINNED, 0, _ON_DEVICE, device.index)
        unit, self.address = c_size_t(), c_uint64()
        self._call("cuMemGetAllocationGranularity", byref(unit), byref(self._properties), c_int(0))
        self._size = c_size_t(cdiv(size, unit.value) * unit.value)
        anywhere = c_uint64(0)
        self._call(
            "cuMemAddressReserve", byref(self.address), self._size, unit, anywhere, _NO_FLAGS
        )

    def map(self) -> None:
        self.unmap()  # what a call that was interrupted has left
        handle, access = c_uint64(), _Access(_ON_DEVICE, self._device.index, _READ_WRITE)
        self._call("cuMemCreate", byref(handle), self._size, byref(self._properties), _NO_FLAGS)
        try:
            self._call("cuMemMap", self.address, self._size, c_size_t(0), handle, _NO_FLAGS)
            self._mapped = True
        finally:
            self._call("cuMemRelease", handle)  # the mapping alone now keeps the memory
        self._call("cuMemSetAccess", self.address, self._size, byref(access), c_size_t(1))

    def unmap(self) -> None:
        if self._mapped:
            torch.cuda.synchronize(self._device)  # unlike cudaFree, unmapping waits for no kernel
            self._call("cuMemUnmap", self.address, self._size)
            self._mapped = False

    def free(self) -> None:
        self.unmap()
        self._call("cuMemAddressFree", self.address, self._size)

    def _call(self, name: str, *args: object) -> None:
        with torch.cuda.device(self._device):
            torch.cuda.current_stream().query()  # makes the context current on this thread
            status = getattr(self._driver, name)(*args)
        if status == _OUT_OF_MEMORY:
            raise torch.OutOfMemoryError(f"{self._device} is out of memory")
        if status:
            raise EngineError(
                f"{name} failed with CUDA error {status}. If this GPU or driver has no virtual "
                "memory management, leave enable_sleep_mode out."
            )
