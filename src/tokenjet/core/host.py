"""What the host gives this process."""

import os
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def count_cores() -> int:
    """Those that it may run on, which a container or `taskset` can make fewer than the host's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spawn_module(
    module: str,
    arguments: Iterable[object],
    descriptors: Sequence[int],
    variables: Mapping[str, str] | None = None,
    **options: Any,
) -> "subprocess.Popen[bytes]":
    """A fresh interpreter that imports from where this one does, and not from the directory.

    `multiprocessing` would run the user's script again, or fork a process that has threads.
    """
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        env={**os.environ, "PYTHONPATH": paths, **(variables or {})},
        **options,
    )
