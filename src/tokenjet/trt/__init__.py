"""Compiles `torch.export` programs to TensorRT for RTX. Useful without the engine."""

from tokenjet.trt.compiler import compile
from tokenjet.trt.errors import InputError, TensorRTError
from tokenjet.trt.network import Network, Spec, Value
from tokenjet.trt.program import Program, load
from tokenjet.trt.registry import converter

__all__ = [
    "InputError",
    "Network",
    "Program",
    "Spec",
    "TensorRTError",
    "Value",
    "compile",
    "converter",
    "load",
]
