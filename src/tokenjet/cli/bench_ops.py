"""`tokenjet bench ops`: what one call of a custom op costs."""

from typing import Annotated

import typer

_HEADINGS = (
    "arguments",
    "plain call",
    "ops.custom_op",
    "Library.impl",
    "torch.library.custom_op",
    "Library.impl / ops",
)


def bench_ops(
    arguments: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            max=64,  # PyTorch's dispatcher takes no more.
            help="A number of tensor arguments. May be repeated.  [default: 1, 5, 11, 30, 51]",
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Report the best of this many rounds.")] = 200,
    grad: Annotated[
        bool, typer.Option("--grad", help="Call with grad enabled, not in inference mode.")
    ] = False,
) -> None:
    """Time a call of a custom op, beside PyTorch's ways to define one."""
    import torch

    from tokenjet.ops.overhead import measure_overhead

    mode = "with grad enabled" if grad else "in inference mode"
    print(f"Microseconds a call, on CPU tensors {mode}, torch {torch.__version__}")
    print("  ".join(_HEADINGS))
    for count in arguments or (1, 5, 11, 30, 51):
        row = measure_overhead(count, rounds, grad)
        times = (row.plain_us, row.tokenjet_us, row.library_impl_us, row.torch_custom_op_us)
        ratio = row.library_impl_us / row.tokenjet_us
        cells = (str(count), *(f"{time:.2f}" for time in times), f"{ratio:.1f}x")
        print("  ".join(cell.rjust(len(h)) for cell, h in zip(cells, _HEADINGS, strict=True)))
