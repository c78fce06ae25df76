"""Runs a serialized engine on CUDA tensors, on PyTorch's current stream."""

import functools
from typing import Any

import torch

from tokenjet.trt.errors import TensorRTError
from tokenjet.trt.library import LOG, named_dtype, trt
from tokenjet.trt.plan import Engine

_ALIGNMENT_BYTES = 256  # what TensorRT asks of every address
_INSTEAD = "Use .evaluate() to check the program's results on the CPU."


def require_card(device: torch.device | None = None) -> None:
    """Raises unless this device, or else the current one, can run the engines."""
    needs = "Engines need an NVIDIA card of compute capability 8.0, 8.6, 8.9, or 12.0 and later"
    if not torch.cuda.is_available():
        raise TensorRTError(f"{needs}, and PyTorch sees no CUDA device. {_INSTEAD}")
    major, minor = torch.cuda.get_device_capability(device)
    if major < 12 and (major, minor) not in ((8, 0), (8, 6), (8, 9)):
        name = torch.cuda.get_device_name(device)
        raise TensorRTError(f"{needs}, and the {name} has {major}.{minor}. {_INSTEAD}")


@functools.cache
def _runtime() -> Any:
    """One for the process, as it must outlive every engine that it loads."""
    return trt.Runtime(LOG)


def _check(succeeded: Any, action: str) -> None:
    if not succeeded:
        raise TensorRTError(f"TensorRT could not {action}: {LOG.take_error()}")


class LoadedEngine:
    """An engine and its execution context, on the device that is current when it is made."""

    def __init__(self, step: Engine, serialized: torch.Tensor, device: torch.device) -> None:
        self._step, self._device = step, device
        LOG.take_error()
        data = serialized.numpy().data
        validity, flags = _runtime().get_engine_validity(data[: _runtime().engine_header_size])
        if validity == trt.EngineValidity.INVALID:
            known = trt.EngineInvalidityDiagnostics.__members__
            causes = [name for name, flag in known.items() if flags & int(flag)]
            raise TensorRTError(
                f"TensorRT cannot run this engine here: {', '.join(causes) or LOG.take_error()}. "
                "Check the driver and free memory, or compile again on this machine."
            )
        self._engine = _runtime().deserialize_cuda_engine(data)
        _check(self._engine is not None, "load the engine")
        self._config = self._engine.create_runtime_config()  # kept, as the context may point to it
        self._context = self._engine.create_execution_context(self._config)
        _check(self._context is not None, "compile the engine for this card")

    def run(self, inputs: list[torch.Tensor], stream: int) -> list[torch.Tensor]:
        """Enqueues the engine without waiting for it.

        Copies made here may be freed on return, as PyTorch reuses their memory only in the
        order of this same stream.
        """
        step, context = self._step, self._context
        bound = []
        for name, tensor in zip(step.inputs + step.lengths, inputs, strict=True):
            _check(context.set_input_shape(name, tuple(tensor.shape)), f"set the shape of {name}")
            bound.append(self._bind(name, tensor))
        outputs = []
        for name, dtype in zip(step.outputs, step.output_dtypes, strict=True):
            shape = context.get_tensor_shape(name)
            _check(shape.__len__() >= 0 and -1 not in tuple(shape), f"infer the shape of {name}")
            memory = torch.empty(tuple(shape), dtype=named_dtype(dtype), device=self._device)
            bound.append(self._bind(name, memory))
            outputs.append(bound[-1] if memory.numel() else memory)
        _check(context.execute_async_v3(stream), "run the engine")
        return outputs

    def _bind(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel():  # even an empty tensor needs an address, and one of its own
            tensor = tensor.new_empty(1)
        elif not tensor.is_contiguous() or tensor.data_ptr() % _ALIGNMENT_BYTES:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        _check(self._context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
        return tensor
