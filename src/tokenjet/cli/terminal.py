"""Prints an answer as it is drawn: its text on stdout, and any reasoning on stderr."""

import sys
from contextlib import closing

from tokenjet.core.outputs import CompletionOutput
from tokenjet.engine.intake import Job
from tokenjet.engine.session import Session


def stream_answer(session: Session, job: Job) -> CompletionOutput:
    """Returns what was printed on stdout as its `text`, with all the tokens."""
    whole = CompletionOutput(0, "", [])
    reasoning = False
    try:
        with closing(session.run([job])) as changes:
            for _, answer in changes:
                (piece,) = answer.output(delta=True).outputs
                text = piece.text if piece.content is None else piece.content
                if piece.reasoning:
                    reasoning = True
                    print(piece.reasoning, end="", file=sys.stderr, flush=True)
                if reasoning and (text or piece.finish_reason):
                    reasoning = False
                    print("\n", file=sys.stderr, flush=True)
                print(text, end="", flush=True)
                whole.text += text
                whole.token_ids += piece.token_ids
                whole.finish_reason = piece.finish_reason
    finally:
        print(flush=True)
    return whole
