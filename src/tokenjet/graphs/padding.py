"""Pads tensors up to a captured token count, and cuts results back."""

import bisect
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tokenjet.graphs.indices import is_scatter, written_by


def sorted_counts(token_counts: Iterable[int]) -> tuple[int, ...]:
    counts = list(token_counts)
    if not counts or not all(isinstance(count, int) and count > 0 for count in counts):
        raise ValueError(f"token_counts must be positive integers, but got {counts}.")
    return tuple(sorted(set(counts)))


def next_count(token_counts: Sequence[int], tokens: int) -> int:
    """Returns the smallest count that holds `tokens`, or else the largest."""
    return token_counts[min(bisect.bisect_left(token_counts, tokens), len(token_counts) - 1)]


def fill(buffer: Tensor, tensor: Tensor, dim: int, pad_value: float) -> None:
    """Copies `tensor` to the front of `buffer`, and overwrites the rows of earlier calls."""
    tokens, count = tensor.size(dim), buffer.size(dim)
    if tokens == count:
        buffer.copy_(tensor)
    else:
        buffer.narrow(dim, 0, tokens).copy_(tensor)
        buffer.narrow(dim, tokens, count - tokens).fill_(pad_value)


def cut(tensor: Tensor, dims: list[int], tokens: int) -> Tensor:
    """Drops the padding rows."""
    for dim in dims:
        tensor = tensor.narrow(dim, 0, tokens)
    return tensor


@dataclass(frozen=True, slots=True)
class Padding:
    """Where a traced graph's one dynamic size appears in its inputs and outputs."""

    token_counts: tuple[int, ...]
    numbers: set[int]
    input_dims: dict[int, int]
    output_dims: list[list[int]]

    @staticmethod
    def find(
        inputs: list[Node], outputs: list[Any], counts: tuple[int, ...], unmovable: set[int]
    ) -> "Padding | None":
        given: Any
        given, returned = torch.fx.node.map_arg(
            (inputs, outputs), lambda node: node.meta.get("val")
        )
        sizes = {
            str(size)
            for each in (*given, *returned)
            for size in (each.shape if isinstance(each, Tensor) else [each])
            if _is_dynamic(size)
        }
        input_dims = {i: dims for i, each in enumerate(given) if (dims := _dynamic_dims(each))}
        if not input_dims:
            return None
        if (
            len(sizes) > 1
            or not unmovable.isdisjoint(input_dims)
            or any(len(dims) > 1 or not given[i].is_contiguous() for i, dims in input_dims.items())
            or any(map(_is_dynamic, returned))
        ):
            warnings.warn(
                f"token_counts is ignored for a graph with the dynamic sizes {sorted(sizes)}. "
                "Padding needs one, at most once in each input. Those inputs must be contiguous, "
                "and not returned or viewed with as_strided.",
                stacklevel=2,
            )
            return None
        if (node := _first_leak({inputs[i] for i in input_dims}, outputs)) is not None:
            warnings.warn(
                f"token_counts is ignored for this graph: {node.target} would let padding rows "
                "change real values, so each size is captured as it is. To pad, use PiecewiseGraph "
                "with a spare slot in pad_values.",
                stacklevel=2,
            )
            return None
        return Padding(
            counts,
            {i for i, each in enumerate(given) if _is_dynamic(each)},
            {i: dims[0] for i, dims in input_dims.items()},
            [_dynamic_dims(each) for each in returned],
        )

    def measure(self, args: list[Any]) -> tuple[int, int]:
        """Returns the call's tokens, and the next count or else the largest."""
        position, dim = next(iter(self.input_dims.items()))
        tokens = args[position].size(dim)
        return tokens, next_count(self.token_counts, tokens)

    def cut(self, outputs: Sequence[Any], tokens: int) -> list[Any]:
        results = []
        for output, dims in zip(outputs, self.output_dims, strict=True):
            if dims:
                output = cut(output, dims, tokens)
                # The caller's code was traced with dense strides.
                output = output if output.is_contiguous() else output.clone()
            results.append(output)
        return results


def _first_leak(padded: set[Node], outputs: list[Any]) -> Node | None:
    """The first node that takes padding rows to a place from which they cannot be cut off."""
    from tokenjet.graphs import aliases  # it brings SymPy, which would delay the engine's start

    graph, reached = next(iter(padded)).graph, set(padded)
    for node in graph.nodes:
        if node.op == "placeholder" and _is_dynamic(aliases.value(node)):
            reached.add(node)
        if node.op != "call_function" or reached.isdisjoint(node.all_input_nodes):
            continue
        if is_scatter(node.target):
            return node
        reached.add(node)
        if isinstance(node.target, torch._ops.OpOverload):
            written = written_by(node.target, node.args, node.kwargs)
            roots = {aliases.root(each) for each in written if isinstance(each, Node)}
            if any(each.op == "placeholder" for each in roots - padded):
                return node
            reached |= {each for each in graph.nodes if aliases.root(each) in roots}
    uncut = (each for each in outputs if each in reached and not _dynamic_dims(aliases.value(each)))
    return next(uncut, None)


def _is_dynamic(size: object) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _dynamic_dims(example: object) -> list[int]:
    shape = example.shape if isinstance(example, Tensor) else ()
    return [dim for dim, size in enumerate(shape) if _is_dynamic(size)]
