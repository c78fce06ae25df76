"""The OpenAI-compatible server. Nothing here imports torch: the step loop has its own process.

A request goes through `body` (bytes to fields), `orders` (fields to the engine's jobs, on a
thread) and `dispatch` (jobs out, steps in). `delivery` then sends what a `Reply` makes of it.
"""

from tokenjet.server.run import run
from tokenjet.server.settings import ServerSettings

__all__ = ["ServerSettings", "run"]
