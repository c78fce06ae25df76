"""`tokenjet serve`: the OpenAI-compatible server."""

import os
import signal
from typing import Annotated

import typer

from tokenjet.cli.app import note
from tokenjet.cli.flags import with_settings
from tokenjet.core.settings import EngineSettings

_KEY_VARIABLE = "TOKENJET_API_KEY"


@with_settings
def serve(
    settings: EngineSettings,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(help=f"Require this key. Default: ${_KEY_VARIABLE}, or none.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(help="What clients call the model. May be repeated. Default: MODEL."),
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(help="A Jinja file or text, in place of the model's template.")
    ] = None,
    tool_call_parser: Annotated[
        str | None,
        typer.Option(help="hermes, llama3_json, mistral or openai. Default: as the template says."),
    ] = None,
    reasoning_parser: Annotated[
        str | None,
        typer.Option(help="qwen3, deepseek_r1, mistral or openai_gptoss. Default: likewise."),
    ] = None,
    metrics_prefix: Annotated[
        str, typer.Option(help="Starts each metric's name. vllm: suits vLLM's dashboards.")
    ] = "tokenjet:",
    max_queued_requests: Annotated[
        int, typer.Option(help="The most sequences that may wait. More get a 429.")
    ] = 8192,
    step_timeout: Annotated[
        float, typer.Option(help="Seconds after which a step counts as hung, and the server exits.")
    ] = 300,
    shutdown_timeout: Annotated[
        float, typer.Option(help="Seconds that open requests get to finish after SIGTERM.")
    ] = 30,
    enable_auto_tool_choice: Annotated[
        bool, typer.Option("--enable-auto-tool-choice", help="For vLLM's launch lines: always on.")
    ] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="For vLLM's launch lines: no code is run.")
    ] = False,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    from tokenjet.server import ServerSettings, run

    if trust_remote_code:
        note("warning: --trust-remote-code does nothing. No code from a checkpoint is ever run.")
    server_settings = ServerSettings(
        host=host,
        port=port,
        # Not typer's envvar, which reads an empty variable as no key and would open the server.
        api_key=os.environ.get(_KEY_VARIABLE) if api_key is None else api_key,
        served_model_name=tuple(served_model_name or ()),
        chat_template=chat_template,
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
        metrics_prefix=metrics_prefix,
        max_queued_requests=max_queued_requests,
        step_timeout=step_timeout,
        shutdown_timeout=shutdown_timeout,
    )
    if run(settings, server_settings) == signal.SIGINT:
        raise typer.Exit(130)
