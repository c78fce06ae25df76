"""The TensorRT library itself: its import, its data types and its log."""

import logging
import re
import threading

import torch

try:
    import tensorrt_rtx as trt
except ImportError as error:
    raise ImportError(
        f"TensorRT for RTX cannot be imported ({error}). Run: pip install 'tokenjet[trt]'"
    ) from error

TRT_DTYPES = {
    torch.float32: trt.float32,
    torch.float16: trt.float16,
    torch.bfloat16: trt.bfloat16,
    torch.int32: trt.int32,
    torch.int64: trt.int64,
    torch.bool: trt.bool,
}
TORCH_DTYPES = {theirs: ours for ours, theirs in TRT_DTYPES.items()}
MAX_RANK = trt.Dims.MAX_DIMS


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a data type of this PyTorch")
    return dtype


class _Log(trt.ILogger):
    """Passes messages to `logging`, and keeps the first error for the exception to quote.

    Only the first: without a driver, TensorRT follows each error with an unrelated CUDA error.
    """

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self._first_error = ""

    def log(self, severity: trt.ILogger.Severity, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            self._first_error = self._first_error or message
        if int(severity) <= int(trt.ILogger.Severity.INFO):
            logging.getLogger("tokenjet.trt").debug("%s", message)

    def take_error(self) -> str:
        """The first error since the last call."""
        message, self._first_error = self._first_error, ""
        return re.split(r"\s+In \S+ at /", message)[0] or "it gave no reason"


# TensorRT keeps the first logger that a process gives it, so there is one, and builds take turns.
LOG = _Log()
BUILD_LOCK = threading.RLock()
