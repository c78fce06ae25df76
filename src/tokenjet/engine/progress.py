"""A progress bar for a batch of prompts, on stderr."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokenjet.core.outputs import RequestOutput


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[RequestOutput | None], None]]:
    """Gives a function to call with each finished output, or None for a refused prompt."""
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("prompts"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[rate]:,.0f} output tokens/s"),
    )
    # Drawing takes the GIL from the step loop, so it is done seldom.
    with progress.Progress(
        *columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total, rate=0)
        started, tokens = time.perf_counter(), 0

        def advance(output: RequestOutput | None) -> None:
            nonlocal tokens
            tokens += sum(len(choice.token_ids) for choice in output.outputs) if output else 0
            bar.update(task, advance=1, rate=tokens / (time.perf_counter() - started))

        yield advance
