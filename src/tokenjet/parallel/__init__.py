"""Several ranks as one: their group, the all-reduce, and the windows that it works in."""

from tokenjet.parallel.collect import collect_tensors
from tokenjet.parallel.windows import WindowPool

__all__ = ["WindowPool", "collect_tensors"]
