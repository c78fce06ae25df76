"""Which adapter has which of the device's slots, and the requests that wait for one."""

from dataclasses import dataclass, field

from tokenjet.scheduler.rows import Sequence


@dataclass(eq=False, slots=True)
class Slot:
    index: int
    adapter: int = 0
    lacking: int = 0  # the pieces of its adapter that are still to be copied
    users: set[int] = field(default_factory=set)


class AdapterSlots:
    """A request keeps its adapter's slot from when it joins the queue until it ends.

    Those without one wait here, in nobody's way. While any does, one slot takes no new requests,
    so that it comes free however popular its adapter is. A new adapter is copied in `pieces`, one
    beside each step, and its requests wait here for that too.
    """

    def __init__(self, count: int, pieces: int = 0) -> None:
        self._pieces = pieces
        self._slots = [Slot(index) for index in range(count)]  # the longest unused first
        self._held: dict[int, Slot] = {}  # by request
        self._lines: dict[int, dict[int, Sequence]] = {}  # by adapter, then by request
        self._waiting: dict[int, int] = {}  # by request: its adapter
        self._seated: dict[int, Sequence] = {}  # by request: those whose slot is being filled
        self._draining: Slot | None = None

    def __len__(self) -> int:
        return len(self._waiting) + len(self._seated)

    @property
    def filling(self) -> Slot | None:
        """The slot whose adapter has been awaited longest."""
        return self._held[next(iter(self._seated))] if self._seated else None

    def add(self, sequence: Sequence) -> list[Sequence]:
        """Returns the sequences that may now join the queue."""
        if (adapter := sequence.request.adapter) is None:
            return [sequence]
        self._waiting[sequence.request.id] = adapter.id
        self._lines.setdefault(adapter.id, {})[sequence.request.id] = sequence
        return self._assign()

    def remove(self, request_id: int) -> list[Sequence]:
        """The same, once a request has ended."""
        if slot := self._held.pop(request_id, None):
            slot.users.remove(request_id)
            self._seated.pop(request_id, None)
            self._slots.remove(slot)
            self._slots.append(slot)
        elif adapter := self._waiting.pop(request_id, None):
            del self._lines[adapter][request_id]
            if not self._lines[adapter]:
                del self._lines[adapter]
        return self._assign() if self._lines else []

    def fill_piece(self, slot: Slot) -> list[Sequence]:
        """The same, once a step has been planned that copies a piece to `slot`."""
        slot.lacking -= 1
        return self._take_filled()

    def fill_at_once(self) -> list[Sequence]:
        """The same, where the step that admits a request may wait for the rest of its adapter."""
        for request_id in self._seated:
            self._held[request_id].lacking = 0
        return self._take_filled()

    def _take_filled(self) -> list[Sequence]:
        filled = [id_ for id_ in self._seated if not self._held[id_].lacking]
        return [self._seated.pop(id_) for id_ in filled]

    def _assign(self) -> list[Sequence]:
        """Adapters get slots in the order in which they began to wait."""
        ready, blocked = list[Sequence](), False
        for adapter in list(self._lines):
            own = (slot for slot in self._slots if slot.adapter == adapter)
            slot = next(own, None) or next((slot for slot in self._slots if not slot.users), None)
            if slot is None:
                blocked = True
                self._draining = self._draining or min(self._slots, key=lambda s: len(s.users))
            elif not (blocked and slot is self._draining):
                ready += self._seat(slot, adapter)
        return ready

    def _seat(self, slot: Slot, adapter: int) -> list[Sequence]:
        line = self._lines.pop(adapter)
        if slot.adapter != adapter:
            slot.adapter, slot.lacking = adapter, self._pieces
        if slot is self._draining:
            self._draining = None
        for request_id, sequence in line.items():
            del self._waiting[request_id]
            slot.users.add(request_id)
            self._held[request_id], sequence.adapter_slot = slot, slot.index
        if slot.lacking:
            self._seated |= line
            return []
        return list(line.values())
