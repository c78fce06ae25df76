"""A worker whose first step raises, or never ends while its heartbeats go on, as FAULT says."""

import os
import threading

from tokenjet.engine.ranks.worker import main
from tokenjet.runner import Runner


def forward(self, plan):
    if os.environ["FAULT"] == "hang":
        threading.Event().wait()
    raise ZeroDivisionError("on purpose")


if __name__ == "__main__":
    Runner.forward = forward
    main()
