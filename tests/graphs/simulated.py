"""Stands in for CUDA's stream capture on the CPU, so that the logic above it runs without a GPU.

As with CUDA, a capture computes nothing, a replay reuses the captured addresses and runs no
Python, and reading a value during a capture is an error.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tokenjet.graphs.marks import is_eager_op

UNWRITTEN = 111


class SimulatedGraph:
    def __init__(self):
        self.launches = []
        self.memory = []

    # A capture error blames no frame with such a name.
    def __torch_record__(self, op, args, kwargs):
        schema = op._schema
        if op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError("operation not permitted when stream is capturing")
        if op.is_view or "empty" in schema.name or schema.name.endswith(("_unsafe_view", ":set_")):
            self.memory.append(op(*args, **kwargs))
            return self.memory[-1]
        given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
        written = tensors([given.get(a.name) for a in schema.arguments if a.is_write])
        # The op runs only to learn its shapes, on zeros where an index would be unwritten.
        inputs = tensors((args, kwargs))
        blank = [t for t in inputs if not t.is_floating_point() and 0 not in t.stride()]
        saved = [(t.data, t.clone()) for t in written + blank]
        for tensor in blank:
            tensor.data.zero_()
        result = op(*args, **kwargs)
        for tensor, contents in saved:
            tensor.copy_(contents)
        fresh = not any(r.alias_info for r in schema.returns)
        outputs = tensors(result) if fresh else []
        for output in outputs:
            output.fill_(UNWRITTEN)
        self.launches.append((op, args, kwargs, outputs))
        return result

    def replay(self):
        with torch.inference_mode():
            for op, args, kwargs, outputs in self.launches:
                for output, value in zip(outputs, tensors(op(*args, **kwargs)), strict=False):
                    output.copy_(value)


class SimulatedRecorder(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device
        self.graphs = []
        self.open = None

    @staticmethod
    def supports(device):
        return True

    @contextmanager
    def session(self):
        with self:
            yield

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.open is None:
            return op(*args, **kwargs)
        if is_eager_op(op):  # Its kernel may end the capture, so it is not one launch.
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        return self.open.__torch_record__(op, args, kwargs)

    def begin(self):
        self.open = SimulatedGraph()

    def end(self):
        graph, self.open = self.open, None
        self.graphs.append(graph)
        return graph if graph.launches else None

    def trim(self):
        pass

    def close(self):
        self.graphs.clear()


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
