"""Runs the prompts of `tokenjet generate`, and keeps what has finished whatever happens."""

import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tokenjet.cli.app import note
from tokenjet.cli.prompt_file import PromptLine
from tokenjet.cli.result_file import write_results
from tokenjet.cli.terminal import stream_answer
from tokenjet.core.errors import ContextLengthError, RequestError
from tokenjet.core.outputs import Logprob, RequestOutput
from tokenjet.engine.intake import Job
from tokenjet.engine.progress import progress_bar
from tokenjet.engine.session import Session

DEFAULT_MAX_TOKENS = 256

Record = dict[str, Any]


class Batch:
    """A line's own settings come before the flags, and the flags before the model's defaults."""

    def __init__(self, session: Session, sampling: dict[str, Any], chat: bool) -> None:
        self._session = session
        self._sampling = sampling
        self._chat = chat

    def show(self, line: PromptLine) -> None:
        """Prints one prompt's answer as it is drawn."""
        output = stream_answer(self._session, self._job(line, stream=True))
        if output.finish_reason == "length" and "max_tokens" not in self._sampling:
            note(f"the answer was cut at {len(output.token_ids)} tokens. See --max-tokens.")
        elif not output.text and not self._chat:
            note("the model added nothing to this text. To ask it a question, add --chat.")

    def write(self, lines: list[PromptLine], path: Path | None) -> bool:
        """Writes a record for each answer, in the lines' order. Says whether none was refused."""
        records: dict[int, list[Record]] = {}
        accepted: list[PromptLine] = []
        refused = 0

        def refuse(line: PromptLine, error: Exception) -> None:
            nonlocal refused
            refused += 1
            records[line.number] = [{**line.fields, "line": line.number, "error": str(error)}]
            note(f"error: line {line.number}: {error}")
            advance(None)

        def jobs() -> Iterator[Job]:
            for line in lines:
                try:
                    job = self._job(line, stream=False)
                except RequestError as error:
                    refuse(line, error)
                else:
                    accepted.append(line)
                    yield job

        try:
            with (
                _interrupt_on_sigterm(),
                progress_bar(len(lines)) as advance,
                closing(self._session.run(jobs())) as changes,
            ):
                for index, answer in changes:
                    line = accepted[index]
                    if answer.error is not None:
                        refuse(line, answer.error)
                    elif not answer.unfinished:
                        output = answer.output()
                        records[line.number] = self._records(line, output)
                        advance(output)
        finally:
            answered = len(records) - refused
            if answered:  # an earlier file is worth more than one with no answers
                write_results((r for number in sorted(records) for r in records[number]), path)
            if answered < len(lines):
                kept = f"They are in {path or 'the output'}." if answered else "Nothing is written."
                note(f"{answered} of {len(lines)} prompts were answered. {kept}")
        return not refused

    def _job(self, line: PromptLine, stream: bool) -> Job:
        given = self._sampling | line.sampling
        if "max_tokens" in given:
            return self._job_with(line, given, stream)
        try:
            most = max(DEFAULT_MAX_TOKENS, given.get("min_tokens", 0))
            return self._job_with(line, given | {"max_tokens": most}, stream)
        except ContextLengthError:  # a default gives way to the end of the context
            return self._job_with(line, given | {"max_tokens": None}, stream)

    def _job_with(self, line: PromptLine, sampling: dict[str, Any], stream: bool) -> Job:
        intake, field = self._session.intake, line.fields.get
        params, messages = replace(intake.default_params, **sampling), field("messages")
        if self._chat and field("prompt"):
            messages = [{"role": "user", "content": field("prompt")}]
        if messages is not None:
            variables = field("chat_template_kwargs")
            return intake.chat(messages, params, stream, field("tools"), variables)
        prompt = {key: field(key) for key in ("prompt", "prompt_token_ids")}
        return intake.prompt(prompt, params, stream)

    def _records(self, line: PromptLine, output: RequestOutput) -> list[Record]:
        records = []
        for choice in output.outputs:
            has_ids = line.fields.get("prompt_token_ids") is not None
            results = {
                "line": line.number,
                "index": choice.index if len(output.outputs) > 1 else None,
                "text": choice.text if choice.content is None else choice.content,
                "reasoning": choice.reasoning,
                "tool_calls": [asdict(call) for call in choice.tool_calls] or None,
                "token_ids": choice.token_ids if has_ids else None,
                "output_logprobs": _positions(choice.logprobs),
                "input_logprobs": _positions(output.prompt_logprobs),
                "finish_reason": choice.finish_reason,
                "prompt_tokens": len(output.prompt_token_ids),
                "completion_tokens": len(choice.token_ids),
            }
            records.append(line.fields | {k: v for k, v in results.items() if v is not None})
        return records


def _positions(positions: list[Any] | None) -> list[Any] | None:
    def entries(position: dict[int, Logprob]) -> list[Record]:
        return [{"token_id": token, **asdict(entry)} for token, entry in position.items()]

    return positions and [position and entries(position) for position in positions]


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """A job scheduler's time limit then keeps the finished results, as Ctrl-C does."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
