"""The built-in converters. Importing this package registers them."""

from tokenjet.trt.converters import (  # noqa: F401
    convolution,
    index,
    index_put,
    linear,
    pointwise,
    reduction,
    shape,
)
