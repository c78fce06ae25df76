"""Works out which nodes of an ATen graph share memory, and which of them read it."""

import functools
import operator
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

# `scatter(base, part, *where)` is a copy of `base` with `view(base, *where)` replaced by `part`.
VIEW_OF_SCATTER: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
}
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_IDENTITIES = (aten.alias.default, aten.detach.default)
_METADATA = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)

Path = tuple[Any, ...]


def strided_view(base: Tensor, size: list[int], stride: list[int], skip: int) -> Tensor:
    """`as_strided`, counting from `base` and not from its storage: no guard fixes that offset."""
    return base.as_strided(size, stride, base.storage_offset() + skip)


def uses_storage_offsets(graph: Graph) -> bool:
    """Tells whether the graph would read other elements if an input had another offset."""
    return any("as_strided" in str(node.target) for node in graph.nodes)


def viewed(node: Node) -> Node | None:
    """Returns the node that `node` is a view of, if it is one."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node):
        return None
    if node.target is operator.getitem:
        return source if viewed(source) is not None else None
    # `_unsafe_view` is a view whose schema does not say so.
    if node.target in (strided_view, *_RESHAPES) or getattr(node.target, "is_view", False):
        return source
    return None


def parent(node: Node) -> Node | None:
    """Returns the node whose memory `node` is in: what it views, or what it wrote in place."""
    if isinstance(node.target, torch._ops.OpOverload):
        returns = node.target._schema.returns
        if len(returns) == 1 and returns[0].alias_info and returns[0].alias_info.is_write:
            return node.all_input_nodes[0]
    return viewed(node)


def root(node: Node) -> Node:
    """Returns the node that owns the memory of `node`."""
    while (above := parent(node)) is not None:
        node = above
    return node


def readers(owner: Node, stop: Container[Node]) -> Iterator[tuple[Node, Node]]:
    """Yields each `(user, alias)` in which a node touches the contents of `owner`'s memory.

    The results of the writes in `stop` are not followed.
    """
    pending = [owner]
    while pending:
        alias = pending.pop()
        for user in alias.users:
            if parent(user) is alias and user not in stop:
                pending.append(user)
            if viewed(user) is not alias and user.target not in _METADATA:
                yield user, alias


def path(node: Node) -> Path:
    """Spells out a node as its root and a run of views. Equal paths are the same elements."""
    above = parent(node)
    if above is None:
        return (node,)
    if viewed(node) is None or node.target in _IDENTITIES:
        return path(above)
    if node.target in _RESHAPES:
        # A reshape that is undone, as after an in-place op on it, leads back to its source.
        source: Node | None = above
        while source is not None:
            if _spell(value(source).shape) == _spell(value(node).shape):
                return path(source)
            whole = viewed(source) is None or source.target in (*_RESHAPES, *_IDENTITIES)
            source = parent(source) if whole else None
    return (*path(above), _step(node.target, node.args[1:], node.kwargs))


def window(scatter: Node) -> Path:
    """Returns the path of the elements that a scatter replaces."""
    view = VIEW_OF_SCATTER[scatter.target]
    return (*path(scatter.all_input_nodes[0]), _step(view, scatter.args[2:], scatter.kwargs))


def value(node: Any) -> Any:
    """Returns the fake tensor or symbolic number that a node stood for when it was traced."""
    return torch.fx.node.map_arg(node, lambda each: each.meta.get("val"))


def disjoint(a: Tensor, b: Tensor) -> bool:
    """Proves that two fake views of one buffer have no element in common, or returns False."""
    if a.dtype != b.dtype:
        return False
    starts = a.storage_offset(), b.storage_offset()
    if _apart(starts, (_width(a), _width(b))):
        return True
    # Columns of one matrix, as are q, k and v in a fused projection.
    for pitch in (*a.stride(), *b.stride()):
        if statically_known_true(pitch > 0):
            columns = starts[0] % pitch, starts[1] % pitch
            widths = _width(a, pitch), _width(b, pitch)
            fits = [
                statically_known_true(c + w <= pitch) for c, w in zip(columns, widths, strict=True)
            ]
            if all(fits) and _apart(columns, widths):
                return True
    return False


def _width(tensor: Tensor, pitch: Any = None) -> Any:
    """Counts from the first element to the last: in all, or within a row of `pitch` elements."""
    within_row = [
        (size - 1) * stride
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        if pitch is None or not statically_known_true(stride % pitch == 0)
    ]
    return 1 + sum(within_row)


def _apart(starts: tuple[Any, Any], lengths: tuple[Any, Any]) -> bool:
    return any(statically_known_true(starts[i] + lengths[i] <= starts[1 - i]) for i in (0, 1))


def _step(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    defaults = [kwargs.get(name, default) for name, default in _defaults(target)[len(args) :]]
    return (target, _spell([*args, *defaults]))


@functools.cache
def _defaults(target: Any) -> list[tuple[str, Any]]:
    arguments = target._schema.arguments[1:] if hasattr(target, "_schema") else []
    return [(argument.name, argument.default_value) for argument in arguments]


def _spell(argument: Any) -> Any:
    """Symbolic sizes are compared as text, because `==` on them would add a guard."""
    if isinstance(argument, list | tuple):
        return tuple(map(_spell, argument))
    if isinstance(argument, Node):
        return str(value(argument)) if isinstance(value(argument), torch.SymInt) else argument
    return str(argument)
