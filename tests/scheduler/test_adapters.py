"""Slots go to adapters without mixing them up, holding others up or starving any."""

import random
from types import SimpleNamespace

import pytest

from tokenjet.core.messages import Adapter
from tokenjet.scheduler.adapters import AdapterSlots


def sequence(id_, adapter):
    return SimpleNamespace(
        request=SimpleNamespace(id=id_, adapter=adapter and Adapter(adapter, b""))
    )


def ids(sequences):
    return [each.request.id for each in sequences]


def test_one_slot_drains_for_a_waiting_adapter_while_the_others_go_on():
    slots, adapters = AdapterSlots(2), [1, 1, 2, 3, None, 1, 2]
    ready = [ids(slots.add(sequence(id_, adapter))) for id_, adapter in enumerate(adapters)]
    assert ready == [[0], [1], [2], [], [4], [5], []]
    assert ids(slots.remove(2)) == [3] and ids(slots.remove(3)) == [6] and not slots


def test_a_slot_stops_draining_when_its_waiter_leaves():
    slots = AdapterSlots(1)
    for id_, adapter in enumerate([1, 2, 1]):
        slots.add(sequence(id_, adapter))
    assert ids(slots.remove(1)) == [2]


def test_requests_wait_for_every_piece_of_a_new_adapter_and_of_no_other():
    slots = AdapterSlots(2, pieces=2)
    assert not any(slots.add(sequence(id_, adapter)) for id_, adapter in enumerate([1, 2, 1, 2]))
    assert not slots.fill_piece(slots.filling) and not slots.remove(0) and len(slots) == 3
    assert slots.filling.adapter == 2 and not slots.fill_piece(slots.filling)
    assert ids(slots.fill_piece(slots.filling)) == [1, 3]
    assert ids(slots.add(sequence(4, 2))) == [4]
    assert ids(slots.fill_at_once()) == [2] and slots.filling is None and not slots


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_popular_adapter_starves_no_other(count):
    rng, slots, running, waiting = random.Random(count), AdapterSlots(count), {}, set()
    for id_ in range(3000):
        waiting.add(id_)
        ready = slots.add(sequence(id_, rng.choice([1] * 20 + [2] * 9 + [3, 4, 5])))
        for other in [other for other in running if rng.random() < 0.2]:
            del running[other]
            ready += slots.remove(other)
        running |= {each.request.id: (each.adapter_slot, each.request.adapter.id) for each in ready}
        waiting -= running.keys()
        assert len(dict(running.values())) == len(set(running.values()))
        assert len(slots) == len(waiting) and (running or not waiting)
        assert id_ - min(waiting, default=id_) < 200
