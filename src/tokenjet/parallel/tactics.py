"""Makes every rank run the tactics that rank 0 would, whatever its own host has cached."""

from tokenjet.ops.cache import current_cache
from tokenjet.parallel.group import Group


def share_tactics(group: Group) -> None:
    """Call it before any op runs, since an op remembers its first choice.

    Tactics round differently, and ranks whose routers disagreed would choose different experts.
    """
    entries = current_cache().entries
    shared = group.gather(entries if group.rank == 0 else None)[0]
    if group.rank > 0:
        entries.clear()
        entries.update(shared)
