"""The requests that wait for a row: by priority and then arrival, except that groups take turns."""

from bisect import insort
from collections import OrderedDict

from tokenjet.scheduler.rows import Sequence


class Waiting:
    """For each priority a line of groups, each a line of its own. A lone request is a group."""

    def __init__(self) -> None:
        self._lines: dict[int, OrderedDict[int, list[Sequence]]] = {}
        self._priorities: list[int] = []  # those of `_lines`, in order
        self._by_id: dict[int, Sequence] = {}

    def __len__(self) -> int:
        return len(self._by_id)

    def first(self) -> Sequence:
        return next(iter(self._lines[self._priorities[0]].values()))[0]

    def add(self, sequence: Sequence, front: bool = False) -> None:
        self._by_id[sequence.request.id] = sequence
        if (priority := sequence.request.priority) not in self._lines:
            self._lines[priority] = OrderedDict()
            insort(self._priorities, priority)
        groups = self._lines[priority]
        line = groups.setdefault(sequence.group, [])
        line.insert(0 if front else len(line), sequence)
        if front:
            groups.move_to_end(sequence.group, last=False)

    def remove(self, request_id: int) -> None:
        if sequence := self._by_id.pop(request_id, None):
            groups = self._lines[priority := sequence.request.priority]
            (line := groups[sequence.group]).remove(sequence)
            if not line:
                del groups[sequence.group]
            if not groups:
                del self._lines[priority]
                self._priorities.remove(priority)

    def defer(self, group: int) -> None:
        """If a group has the first priority, lets the others of it go before what is left of it."""
        if group in (groups := self._lines[self._priorities[0]]):
            groups.move_to_end(group)
