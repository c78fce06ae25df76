"""Turns the functional forms of writes back into writes, wherever nothing can tell.

Tracing replaces each write with an op that returns a changed copy, and then copies the last
version of each input back. For a KV cache that is two copies of the cache in each call.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch._higher_order_ops import auto_functionalize as functional
from torch._prims_common import clone_preserve_strides
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tokenjet.graphs import aliases
from tokenjet.graphs.aliases import VIEW_OF_SCATTER, coincide, known_equal, placed, root, value

aten = torch.ops.aten

# Views that work on any strides.
_REORDERS = (aten.permute.default, aten.t.default, aten.transpose.int, aten.squeeze.dim)


def reinplace(module: GraphModule) -> None:
    """Rewrites a functionalized ATen graph. Each write gets a copy only if it needs one."""
    _Rewriter(module.graph).run()
    module.graph.lint()
    module.recompile()


class _Rewriter:
    """Walks the graph once, in order, so that each decision sees the aliases made before it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._offsets = {
            node: [base.storage_offset() for base in value(node.kwargs.get("_all_bases", ()))]
            for node in graph.nodes
            if node.target is functional.auto_functionalized_v2
        }
        # A symbolic offset is read back at run time, so no rewrite may move such a tensor.
        self._absolute = aliases.uses_storage_offsets(graph) or any(
            _is_symbolic(offset) for offsets in self._offsets.values() for offset in offsets
        )
        # Nodes that are added stand before the current one, so they need no position.
        self._position = {node: index for index, node in enumerate(graph.nodes)}
        self._write_backs = {
            node: node.all_input_nodes[0]
            for node in graph.nodes
            if node.target is aten.copy_.default and node.all_input_nodes[0].op == "placeholder"
        }
        self._versions = {
            target: _history([node.args[1]]) for node, target in self._write_backs.items()
        }
        scatters = [node for node in graph.nodes if node.target in VIEW_OF_SCATTER]
        self._were_writes = _history(scatters).union(*self._versions.values())

    def run(self) -> None:
        for node in self._position:
            with self._graph.inserting_before(node):
                if node._erased:
                    continue
                if node.target is functional.auto_functionalized_v2:
                    self._custom_op(node)
                elif node.target in VIEW_OF_SCATTER:
                    self._scatter(node)
                elif node in self._write_backs:
                    self._write_back(node)
                elif node in self._were_writes:
                    self._aten_op(node)
        for node in reversed(self._graph.nodes):
            if not node.users and (aliases.viewed(node) or node.target is operator.sub):
                self._graph.erase_node(node)

    def _custom_op(self, node: Node) -> None:
        op: Any = node.args[0]
        given: dict[str, Any] = dict(node.kwargs)
        bases = list(given.pop("_all_bases", ()))
        if not isinstance(op, torch._ops.OpOverload) or not bases:
            return
        names, types = functional.get_mutable_args(op)
        views = functional.read_view_information_from_args(names, types, given, bases)
        flat = [v for each in views.values() for v in (each if isinstance(each, list) else [each])]
        reads: list[Node] = []
        torch.fx.node.map_arg(list(given.values()), reads.append)

        def rebuild(view: Any, on: list[Node]) -> Any:
            if view is None or isinstance(view, list):
                return view and [rebuild(each, on) for each in view]
            return self._view(view, on[view.base_index], self._offsets[node][view.base_index])

        targets = []
        for index, base in enumerate(bases):
            parts = [rebuild(v, bases) for v in flat if v is not None and v.base_index == index]
            others = bases[:index] + bases[index + 1 :]
            if self._may_write(node, base, parts, reads + others):
                targets.append(base)
            else:
                targets.append(self._add(clone_preserve_strides, base, like=base))

        given |= {name: rebuild(view, targets) for name, view in views.items()}
        args, kwargs = [], {}
        for argument in op._schema.arguments:
            passed = given.get(argument.name, argument.default_value)
            if argument.kwarg_only:
                kwargs[argument.name] = passed
            else:
                args.append(passed)
        call = self._graph.call_function(op, tuple(args), kwargs)

        # The functional form returns the op's results, or one None, and then the new bases.
        count = max(len(op._schema.returns), 1)
        call.meta["val"] = value(node)[0] if count == 1 else value(node)[:count]
        for item in list(node.users):
            index = cast(int, item.args[1])
            if index >= count:
                self._replace(item, targets[index - count])
            elif count == 1:
                self._replace(item, call)
            else:
                item.replace_input_with(node, call)
        self._graph.erase_node(node)

    def _view(self, view: Any, base: Node, offset: Any) -> Node:
        """Rebuilds a written view, which was recorded while `base` had this storage offset."""

        def less(number: Any, shift: Any) -> Any:
            if isinstance(number, Node) or isinstance(shift, Node):
                return self._add(operator.sub, number, shift)
            return number - shift

        if isinstance(view, functional.SliceViewInfo):
            shift: Any = 0
            if _slices_count_from_storage() and not known_equal(offset, 0):
                stride = self._add(aten.sym_stride.int, base, view.dim)
                shift = self._add(operator.floordiv, self._offset(base, offset), stride)
            bounds = less(view.start, shift), less(view.end, shift)
            return self._add(aten.slice.Tensor, base, view.dim, *bounds)
        if isinstance(view, functional.AsStridedViewInfo):
            skip = less(view.storage_offset, self._offset(base, offset))
            return self._add(aliases.strided_view, base, view.size, view.stride, skip)
        return base

    def _offset(self, base: Node, traced: Any) -> Any:
        return self._add(aten.sym_storage_offset.default, base) if _is_symbolic(traced) else traced

    def _aten_op(self, node: Node) -> None:
        op = _in_place_form(node.target)
        if op is None or not isinstance(target := node.args[0], Node):
            return
        old, new = value(target), value(node)
        if old.dtype != new.dtype or not known_equal(old.shape, new.shape):
            return
        reads: list[Node] = []
        torch.fx.node.map_arg((node.args[1:], node.kwargs), reads.append)
        if self._layout_allows(node, target) and self._may_write(node, target, [target], reads):
            node.target = op
            node.meta["val"] = old

    def _scatter(self, node: Node) -> None:
        base, part = node.args[:2]
        assert isinstance(base, Node) and isinstance(part, Node)
        if not self._layout_allows(node, base):
            return
        if root(part) is not root(base) or not coincide(placed(part), aliases.window(node)):
            where: dict[str, Any] = dict(node.kwargs)
            place = self._add(VIEW_OF_SCATTER[node.target], base, *node.args[2:], **where)
            if not self._may_write(node, base, [place], [part]):
                return
            self._add(aten.copy_.default, place, part, like=place)
        self._replace(node, base)

    def _write_back(self, node: Node) -> None:
        target, source = self._write_backs[node], node.args[1]
        assert isinstance(source, Node)
        if root(source) is target and coincide(placed(source), value(target)):
            self._replace(node, target)

    def _may_write(self, node: Node, base: Node, parts: list[Node], reads: Sequence[Node]) -> bool:
        """Tells whether `node`, which reads `reads`, may overwrite these views of `base`."""
        owner = root(base)
        if owner.op == "placeholder":
            # The caller sees an input change, so the program itself must have changed it here.
            if node not in self._versions.get(owner, ()):
                return False
        elif not _is_fresh(owner):
            return False
        if any(_repeats_elements(value(part)) for part in parts):
            return False
        for read in reads:
            if root(read) is owner and not all(
                aliases.disjoint(placed(read), placed(part)) for part in parts
            ):
                return False
        return not any(
            self._position.get(user, -1) > self._position[node]
            and not self._overwrites(user, alias, parts)
            for user, alias in aliases.readers(owner, stop=self._write_backs)
        )

    def _overwrites(self, user: Node, alias: Node, parts: list[Node]) -> bool:
        """Tells whether `user` takes `alias` only to replace these parts of it."""
        if user.args[0] is not alias or alias in user.args[1:]:
            return False
        if user.target in VIEW_OF_SCATTER:
            window = aliases.window(user)
            return all(_lies_in(part, window) for part in parts)
        return user in self._write_backs

    def _layout_allows(self, node: Node, target: Node) -> bool:
        """The users of `node` were traced with its strides, which `target` may not have."""
        old, new = placed(target), value(node)
        if known_equal(old.stride(), new.stride()) and (
            not self._absolute or known_equal(old.storage_offset(), new.storage_offset())
        ):
            return True
        return self._only_stored(node)

    def _only_stored(self, node: Node) -> bool:
        return all(
            self._only_stored(user)
            if user.target in _REORDERS
            else (user in self._write_backs or user.target in VIEW_OF_SCATTER)
            and user.args[0] is not node
            for user in node.users
        )

    def _add(self, target: Any, *args: Any, like: Node | None = None, **kwargs: Any) -> Node:
        node = self._graph.call_function(target, args, kwargs)
        node.meta["val"] = value(like) if like else target(*value(args), **value(kwargs))
        return node

    def _replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        self._graph.erase_node(old)


def _history(last: list[Any]) -> set[Node]:
    """Collects the writes that led to these nodes. Each took the version before it first."""
    found: set[Node] = set()
    pending = list(last)
    while pending:
        node = pending.pop()
        if not isinstance(node, Node) or node in found:
            continue
        found.add(node)
        source: Any = node.args[0] if node.args else None
        if node.target is operator.getitem and source.target is functional.auto_functionalized_v2:
            bases = source.kwargs.get("_all_bases", ())
            index = cast(int, node.args[1]) - (len(value(source)) - len(bases))
            if index >= 0:
                found.add(source)
                pending.append(bases[index])
        elif node.target in VIEW_OF_SCATTER:
            pending += node.args[:2]
        elif aliases.viewed(node) is not None or _in_place_form(node.target) is not None:
            pending.append(source)
    return found


def _in_place_form(op: Any) -> Any:
    """Finds `op_`: the op with the same arguments, which writes the first and returns it."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten" or op.is_view:
        return None
    packet = getattr(aten, f"{op._opname}_", None)
    for name in packet.overloads() if packet is not None else ():
        candidate = getattr(packet, name)
        if _signature(candidate) == _signature(op) and torch.Tag.inplace_view not in candidate.tags:
            return candidate
    return None


def _signature(op: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments]


def _lies_in(part: Node, window: torch.Tensor) -> bool:
    for node in aliases.lineage(part):
        if isinstance(fake := placed(node), torch.Tensor) and coincide(fake, window):
            return True
        if "strided" in str(node.target):  # Only such a view can reach outside what it views.
            break
    return False


def _is_fresh(owner: Node) -> bool:
    """Constants, and whatever a higher-order op returns, may be someone else's memory."""
    while owner.target is operator.getitem:
        owner = owner.all_input_nodes[0]
    return isinstance(owner.target, torch._ops.OpOverload) or owner.target is clone_preserve_strides


def _repeats_elements(tensor: torch.Tensor) -> bool:
    return any(
        statically_known_true(stride == 0) and not statically_known_true(size <= 1)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _is_symbolic(number: Any) -> bool:
    return isinstance(number, torch.SymInt)


@functools.cache
def _slices_count_from_storage() -> bool:
    """Some versions of torch count a written slice from the storage's start, not the base's."""
    base = torch.empty(4, device="meta")[1:]
    return functional.try_use_slice(base, base[:1]) == (0, 1, 2)
