import socket
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from tokenjet import SamplingParams, StructuredOutputsParams
from tokenjet.core.step import Admission, StepPlan, StepResult, TokenMasks
from tokenjet.engine.ranks.links import Link
from tokenjet.engine.ranks.messages import Close, Command, Forward, Sample
from tokenjet.engine.ranks.worker import Worker
from tokenjet.engine.wire import FrameReader, frame


def through_the_wire(command):
    (received,) = FrameReader(Command).feed(frame(command))
    return received


def assert_same(found, expected):
    for name in expected.__slots__:
        a, b = getattr(found, name), getattr(expected, name)
        if isinstance(b, np.ndarray):
            assert a.dtype == b.dtype and np.array_equal(a, b)
        elif name != "admissions":
            assert a == b


def test_a_worker_gets_the_plan_and_the_masks_as_they_were():
    params = SamplingParams(top_p=0.5, logit_bias={7: -2.5}, min_tokens=2, max_tokens=None)
    given = replace(params, stop="\ud800", structured_outputs=StructuredOutputsParams(regex="a"))
    admission = Admission(3, np.int32([4, 5, 6]), 2, given, 2**64 - 1, (9,), None, True)
    counts, writes = np.int32([1, 0, 3, 0])[::2], np.zeros((0, 4), np.int32)
    plan = StepPlan(np.int32([0, 3]), np.int32([8, 0]), counts, counts > 1, (admission,), writes)
    found = through_the_wire(Forward.of(plan)).plan()
    assert_same(found, plan)
    shared = replace(plan, shares=counts > 0, shared_tokens=7)
    assert_same(through_the_wire(Forward.of(shared)).plan(), shared)
    assert_same(*found.admissions, msgspec.structs.replace(admission, params=params))
    masks = TokenMasks(np.int32([1]), np.int32([[-1, 5]]))
    assert_same(through_the_wire(Sample.of(masks)).masks(), masks)
    assert through_the_wire(Sample.of(None)).masks() is None


def test_anything_but_a_command_is_refused():
    with pytest.raises(msgspec.ValidationError):
        through_the_wire({"type": "Exec"})


def test_a_worker_enqueues_a_step_before_it_waits_for_the_one_before():
    calls, row = [], np.int32([0])

    def sample(masks):
        step = calls[-1][-1]
        return SimpleNamespace(wait=lambda: calls.append(f"wait {step}") or StepResult(row[None]))

    runner = SimpleNamespace(
        forward=lambda plan: calls.append(f"run {plan.starts[0]}"), sample=sample, check=list
    )
    plans = [StepPlan(row, row + i, row + 1, row == 0, (), row[:0]) for i in range(3)]
    commands = [command for plan in plans for command in (Forward.of(plan), Sample.of(None))]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        Worker(1, 2, Link(0, ours, ours), None)._step(runner, iter([*commands, Close()]))
    assert calls == ["run 0", "run 1", "wait 0", "run 2", "wait 1"]
