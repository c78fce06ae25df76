"""A worker that raises, hangs while its heartbeats go on, or samples other tokens: FAULT."""

import os
import threading
from dataclasses import replace

from msgspec import structs

from tokenjet.engine.ranks.worker import main
from tokenjet.runner import ModelRunner


def forward(self, plan, sound=ModelRunner.forward):
    if os.environ["FAULT"] == "diverge":
        sampled = [replace(a.params, temperature=1e3) for a in plan.admissions]
        pairs = zip(plan.admissions, sampled, strict=True)
        changed = (structs.replace(a, params=p) for a, p in pairs)
        return sound(self, replace(plan, admissions=tuple(changed)))
    if os.environ["FAULT"] == "hang":
        threading.Event().wait()
    raise ZeroDivisionError("on purpose")


if __name__ == "__main__":
    ModelRunner.forward = forward
    main()
