"""Runs a TensorRT network on the CPU, layer by layer, to check what it computes."""

from collections.abc import Mapping

import numpy as np
import torch

from tokenjet.trt.errors import InputError, TensorRTError
from tokenjet.trt.library import named_dtype
from tokenjet.trt.plan import Engine, Layer
from tokenjet.trt.reference import LAYERS, Array


def evaluate(
    engine: Engine, inputs: list[torch.Tensor], tensors: Mapping[str, torch.Tensor]
) -> list[torch.Tensor]:
    if engine.definition is None:
        raise TensorRTError(
            "This program was saved without its networks, so it can only run on a card. "
            "Compile it again, and save it with networks=True."
        )
    layers, outputs = engine.definition.layers, engine.definition.outputs
    last_reader = {number: layer for layer in layers for number in layer.inputs}
    arrays: dict[int | None, Array] = dict(enumerate(map(_to_array, inputs)))
    with np.errstate(all="ignore"):
        for layer in layers:
            if layer.kind == "CONSTANT":
                result = _to_array(tensors[layer.settings["tensor"]])
            else:
                result = _run(layer, [arrays.get(number) for number in layer.inputs])
            arrays[layer.outputs[0]] = result
            for number in layer.inputs:
                if last_reader[number] is layer and number not in outputs:
                    arrays.pop(number, None)
    return [
        torch.from_numpy(np.array(arrays[number], order="C")).to(named_dtype(dtype))
        for number, dtype in zip(outputs, engine.output_dtypes, strict=True)
    ]


def _to_array(tensor: torch.Tensor) -> Array:
    """Half-precision numbers are held in float32, as NumPy has no bfloat16."""
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def _run(layer: Layer, operands: list[Array]) -> Array:
    try:
        result = np.asarray(LAYERS[layer.kind](layer.settings, *operands))
        result = _rounded(result, layer.dtypes[0])
    except (KeyError, NotImplementedError) as error:
        raise TensorRTError(
            f"The evaluator does not know the {layer.kind} layer made for {layer.origin} "
            f"({error}). Run the program on a card, or convert the op with other layers."
        ) from None
    except IndexError as error:
        raise InputError(f"In {layer.origin}, {error}. Check the indices passed in.") from None
    except (ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise TensorRTError(
            f"The {layer.kind} layer made for {layer.origin} does not fit its inputs ({error}). "
            "Check that the module accepts these arguments. If it does, compile it again."
        ) from error
    inferred = layer.shapes[0]
    if result.ndim != len(inferred) or any(
        want not in (-1, have) for want, have in zip(inferred, result.shape, strict=True)
    ):
        raise TensorRTError(
            f"The evaluator's {layer.kind} layer for {layer.origin} has shape {result.shape}, "
            f"where TensorRT infers {inferred}. Please report this."
        )
    return result


def _rounded(x: Array, dtype: str) -> Array:
    if dtype == "float16":
        return x.astype(np.float16).astype(np.float32)
    if dtype == "bfloat16":
        return torch.from_numpy(x.astype(np.float32)).bfloat16().float().numpy()
    return x.astype(dtype, copy=False)
