"""Ranks as threads of this process: the real runner and gloo, without starting interpreters."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from tokenjet.parallel.group import Group
from tokenjet.runner import start_runner


class Ranks:
    def __init__(self, size):
        self.groups, store = [Group(rank, size) for rank in range(size)], dist.HashStore()
        self._threads = [ThreadPoolExecutor(1) for _ in range(size)]
        self.each(lambda group: group.join(store, torch.device("cpu")))

    def each(self, work):
        """`work(group)` on all ranks at once. If it raises on one, the others stop waiting."""
        errors = []

        def run(group):
            try:
                return work(group)
            except BaseException as error:
                errors.append(error)
                for other in self.groups:
                    other.abort("Another rank failed.")

        jobs = [thread.submit(run, g) for thread, g in zip(self._threads, self.groups, strict=True)]
        results = [job.result() for job in jobs]
        if errors:
            raise errors[0]
        return results

    def close(self):
        for group, thread in zip(self.groups, self._threads, strict=True):
            group.close()
            thread.shutdown()


class Runners:
    """One runner for the step loop, which checks that all ranks agree in every step."""

    def __init__(self, size, source, settings):
        self.ranks = Ranks(size)
        self.all = self.ranks.each(lambda group: start_runner(source, settings(group.rank), group))
        (self.limits,) = {runner.limits for runner in self.all}

    def forward(self, plan):
        self.ranks.each(lambda group: self.all[group.rank].forward(plan))

    def wait_for_drafts(self):
        return self.all[0].wait_for_drafts()

    def sample(self, masks):
        first, *rest = self.ranks.each(lambda group: self.all[group.rank].sample(masks).wait())
        assert all((result.token_ids == first.token_ids).all() for result in rest)
        return SimpleNamespace(wait=lambda: first)

    def close(self):
        self.ranks.each(lambda group: self.all[group.rank].close())
        self.ranks.close()


def llm_on_threads(model, size, vary=lambda settings, rank: settings, **settings):
    """An `LLM` that also has each rank's `runners`, and their `ranks`."""
    made = []

    def make_runner(source, given):
        made.append(Runners(size, source, lambda rank: vary(given, rank)))
        return made[0]

    with mock.patch("tokenjet.engine.launch.make_runner", make_runner):
        llm = model.llm(**dict(dtype="float32", device="cpu", max_num_seqs=4) | settings)
    llm.runners, llm.ranks = made[0].all, made[0].ranks
    return llm
