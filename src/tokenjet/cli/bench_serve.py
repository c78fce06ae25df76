"""`tokenjet bench serve`: throughput and latency of any OpenAI-compatible server."""

from __future__ import annotations

import importlib.util
import itertools
import math
import random
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from tokenjet.cli.app import note
from tokenjet.cli.result_file import check_writable, write_results
from tokenjet.core.errors import SettingError

if TYPE_CHECKING:
    from tokenjet.cli.bench_serve_report import Result

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_DEFAULT_CONCURRENCY = 16
_LEAST_REQUESTS = 16
_ROUNDS = 4
_RATE_SECONDS = 30


def bench_serve(
    url: Annotated[str, typer.Option(help="The server's base URL.")] = "http://127.0.0.1:8000",
    model: Annotated[
        str | None, typer.Option(help="Default: the first that the server lists.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="TOKENJET_API_KEY")] = None,
    concurrency: Annotated[
        str | None,
        typer.Option(help="Requests open at once, or a sweep such as 1,8,64. Default: 16."),
    ] = None,
    rate: Annotated[
        str | None, typer.Option(help="Requests a second, at random times, or a sweep of rates.")
    ] = None,
    num_requests: Annotated[
        int | None,
        typer.Option(min=1, help="At each load. Default: 4 for each client, or 30 s of the rate."),
    ] = None,
    input_len: Annotated[int, typer.Option(min=1, help="Words, each about one token.")] = 512,
    output_len: Annotated[int, typer.Option(min=1, help="Tokens in each answer.")] = 128,
    chat: Annotated[bool, typer.Option("--chat", help="Use /chat/completions.")] = False,
    ignore_eos: Annotated[bool, typer.Option(help="Ask for all of --output-len.")] = True,
    temperature: Annotated[float | None, typer.Option(help="Default: the server's.")] = None,
    seed: Annotated[
        int | None, typer.Option(help="Repeats the prompts, which a prefix cache may then hold.")
    ] = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Write the figures here. - is stdout.")
    ] = None,
    plot_path: Annotated[
        Path | None,
        typer.Option("--plot", help="Draw latency against throughput: a .png, .svg or .pdf."),
    ] = None,
) -> None:
    """Load an OpenAI-compatible server, and report its throughput and latency."""
    import uvloop

    from tokenjet.cli import bench_serve_report as report
    from tokenjet.cli.bench_serve_load import Client, Level, Workload
    from tokenjet.server.sockets import allow_many_connections

    base_url, to_stdout = _base_url(url), str(json_path) == "-"
    _check_outputs(None if to_stdout else json_path, plot_path)
    clients = _sweep(concurrency, "--concurrency", int) or [0 if rate else _DEFAULT_CONCURRENCY]
    levels = [
        Level(int(count) or None, pace or None, num_requests or _enough(count, pace))
        for count, pace in itertools.product(clients, _sweep(rate, "--rate", float) or [0])
    ]
    workload = Workload(
        input_len=input_len,
        output_len=output_len,
        chat=chat,
        ignore_eos=ignore_eos,
        temperature=temperature,
    )
    results: list[Result] = []

    async def measure() -> None:
        nonlocal model
        client, rng = Client(base_url, api_key, workload), random.Random(seed)
        async with client.session:
            model = model or await client.first_model()
            (trial,) = await client.run(model, Level(1, None, 1), rng)
            if trial.error:
                raise SettingError(f"A trial request to {base_url} failed: {trial.error}.")
            for level in levels:
                results.append(report.summarize(level, await client.run(model, level, rng)))
                _note_result(results[-1])

    allow_many_connections()
    try:
        uvloop.run(measure())
    finally:  # Ctrl-C keeps the levels that are done
        if results and not to_stdout:
            print(report.table(results))
        if results and json_path:
            record = {"url": base_url, "model": model, **asdict(workload), "seed": seed}
            record["results"] = [asdict(result) for result in results]
            write_results([record], None if to_stdout else json_path)
        if results and plot_path:
            report.plot(results, str(model), plot_path)
    if any(result.failed for result in results):
        raise typer.Exit(1)


def _base_url(url: str) -> str:
    """A bare host gets /v1. A path is taken as it is, as the openai package takes it."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.query or parts.username:
        message = "give http://HOST:PORT, with no query or login. A key goes in --api-key."
        raise typer.BadParameter(message, param_hint="--url")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


def _sweep(text: str | None, flag: str, kind: type[float]) -> list[float]:
    if text is None:
        return []
    try:
        values = [kind(part) for part in text.split(",")]
    except ValueError:
        values = [0]
    if not all(0 < value < math.inf for value in values):
        message = f"give a positive number, or several such as 1,8,64, not {text!r}."
        raise typer.BadParameter(message, param_hint=flag)
    return values


def _enough(concurrency: float, rate: float) -> int:
    return max(_LEAST_REQUESTS, round(rate * _RATE_SECONDS or concurrency * _ROUNDS))


def _check_outputs(json_path: Path | None, plot_path: Path | None) -> None:
    for flag, path in (("--json", json_path), ("--plot", plot_path)):
        try:
            if path is not None:
                check_writable(path, None)
        except SettingError as error:
            raise SettingError(str(error).replace("--output", flag, 1)) from None
    if plot_path is None:
        return
    if plot_path.suffix.lower() not in _PLOT_SUFFIXES:
        raise SettingError(f"--plot {plot_path} must end in one of {', '.join(_PLOT_SUFFIXES)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise SettingError("--plot needs matplotlib. Install it with: pip install 'tokenjet[plot]'")


def _note_result(result: Result) -> None:
    note(f"{result.label}: {result.output_tokens_per_s:,.1f} output tokens/s.")
    if result.input_tokens is None:
        note("warning: the server reports no usage, so each chunk counts as one token.")
    for error, count in result.errors.items():
        note(f"error: {count} of the requests failed: {error}")
