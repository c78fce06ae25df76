"""The `torch.compile` backend. Its imports wait for the first call, as Dynamo takes seconds."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tokenjet.graphs.padding import sorted_counts


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Restores in-place calls, then captures piecewise on CUDA. Also known as `"tokenjet"`.

    `options={"token_counts": [...]}` pads a graph's dynamic size with zeros, up to the next count.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    from tokenjet.graphs.compiled import CompiledGraph
    from tokenjet.graphs.reinplace import reinplace

    options = dict(options or {})
    counts = sorted_counts(options.pop("token_counts")) if "token_counts" in options else ()
    if options or mode is not None:
        raise ValueError(
            f"The tokenjet backend has no modes and only the option 'token_counts', but got "
            f"{list(options) or mode!r}. Remove it."
        )

    def for_inference(graph: torch.fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        reinplace(graph)
        metadata = torch._guards.TracingContext.get().fw_metadata
        static = set(metadata.static_input_indices) if metadata is not None else set()
        return CompiledGraph(graph, static, counts)

    def for_training(graph: torch.fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        warnings.warn(
            "The tokenjet backend leaves a graph that needs gradients as it is. "
            "Call the module under torch.inference_mode() or torch.no_grad().",
            stacklevel=2,
        )
        return make_boxed_func(graph)

    compile_aten = aot_autograd(
        inference_compiler=for_inference,
        fw_compiler=for_training,
        bw_compiler=lambda graph, _: make_boxed_func(graph),
        keep_inference_input_mutations=True,
    )
    return compile_aten(module, example_inputs)
