"""`tokenjet generate`: one prompt, or a file of them."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenjet.cli.flags import with_sampling, with_settings
from tokenjet.cli.prompt_file import PromptLine, read_prompts
from tokenjet.cli.result_file import check_writable
from tokenjet.core.params import SamplingParams
from tokenjet.core.settings import EngineSettings


@with_settings
@with_sampling
def generate(
    settings: EngineSettings,
    sampling: dict[str, Any],
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The text to continue.")
    ] = None,
    input_path: Annotated[
        Path | None,
        typer.Option("--input", "-i", help="Prompts, one a line, as text or JSON. - is stdin."),
    ] = None,
    output_path: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write results here, as JSON Lines.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send each prompt as a user's message in a chat.")
    ] = False,
    encoding: Annotated[
        str | None, typer.Option(help="Of the input, if it is not UTF-8, UTF-16 or UTF-32.")
    ] = None,
) -> None:
    """Continue a prompt, or each prompt in a file.

    An answer ends after 256 tokens, unless --max-tokens says otherwise.
    """
    if (prompt is None) == (input_path is None):
        raise typer.BadParameter("give either a PROMPT or --input FILE.")
    SamplingParams(**sampling)  # a bad flag fails before the model loads
    if input_path is None:
        lines = [PromptLine(1, {"prompt": prompt}, {})]
    else:
        lines = read_prompts(input_path, encoding)
    to_terminal = input_path is None and output_path is None
    if str(output_path) == "-":
        output_path = None
    if output_path is not None:
        check_writable(output_path, input_path)

    from tokenjet.cli.batch import Batch
    from tokenjet.engine.session import Session

    with closing(Session(settings)) as session:
        batch = Batch(session, sampling, chat)
        if to_terminal:
            batch.show(lines[0])
        elif not batch.write(lines, output_path):
            raise typer.Exit(1)
