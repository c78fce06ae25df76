"""Works out which nodes of an ATen graph share memory, and which of them read it."""

import operator
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

aten = torch.ops.aten

# `scatter(base, part, *where)` is a copy of `base` with `view(base, *where)` replaced by `part`.
VIEW_OF_SCATTER: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
}
_METADATA = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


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
    if node.target in (strided_view, aten._unsafe_view.default) or getattr(
        node.target, "is_view", False
    ):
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
    *_, owner = lineage(node)
    return owner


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


def lineage(node: Node) -> Iterator[Node]:
    """Yields `node`, and each node on the way to its root."""
    above: Node | None = node
    while above is not None:
        yield above
        above = parent(above)


def placed(node: Node) -> Any:
    """Returns a fake tensor that lies where `node` now does in its root, which rewrites change."""
    *views, owner = lineage(node)
    fake = value(owner)
    for view in reversed(views):
        if viewed(view) is not None:
            target: Any = view.target
            fake = target(fake, *value(view.args[1:]), **value(view.kwargs))
    return fake


def window(scatter: Node) -> Tensor:
    """Returns the fake view of the elements that a scatter replaces."""
    view, base = VIEW_OF_SCATTER[scatter.target], placed(scatter.all_input_nodes[0])
    return view(base, *value(scatter.args[2:]), **value(scatter.kwargs))


def coincide(a: Tensor, b: Tensor) -> bool:
    """Proves that two fake views of one buffer are the same, or returns False."""
    if a.dtype != b.dtype or not known_equal(a.shape, b.shape):
        return False
    return known_equal(a.storage_offset(), b.storage_offset()) and all(
        known_equal(size, 1) or known_equal(a.stride(dim), b.stride(dim))
        for dim, size in enumerate(a.shape)
    )


def known_equal(a: Any, b: Any) -> bool:
    """Compares sizes without `==`, which would add a guard if they are symbolic."""
    return statically_known_true(sym_eq(a, b))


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
