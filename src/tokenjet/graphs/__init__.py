"""Full and piecewise CUDA graphs for any callable, and a `torch.compile` backend that uses them."""

from tokenjet.graphs.compiler import backend
from tokenjet.graphs.marks import eager
from tokenjet.graphs.piecewise import PiecewiseGraph
from tokenjet.graphs.pool import CaptureError, GraphPool
from tokenjet.graphs.pool import Graph as Graph
from tokenjet.graphs.weak import weak_ref

__all__ = ["CaptureError", "GraphPool", "PiecewiseGraph", "backend", "eager", "weak_ref"]
