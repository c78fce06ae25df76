"""What the host gives this process."""

import os


def count_cores() -> int:
    """Those that it may run on, which a container or `taskset` can make fewer than the host's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
