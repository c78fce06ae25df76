"""What `test_gpu.py` runs, each in its own process: `python -m tests.parallel.on_gpu NAME`."""

import faulthandler
import logging
import os
import subprocess
import sys
import tempfile
import time

import pytest
import torch
import torch.distributed as dist

from tests.parallel.sums import SCALES, Sum
from tokenjet import ops
from tokenjet.graphs import CaptureError, GraphPool
from tokenjet.kernels.gemm.linear import linear_into
from tokenjet.parallel import WindowPool
from tokenjet.parallel.all_reduce import AllReduce
from tokenjet.parallel.group import Group
from tokenjet.parallel.nccl import CollectiveError
from tokenjet.parallel.one_shot import OneShot, mailbox_bytes

DEVICE, BF16 = torch.device("cuda", 0), torch.bfloat16
PATIENCE = 1 << 24  # a few seconds
STARTED = time.monotonic()


def say(*words):
    print(f"[{time.monotonic() - STARTED:5.1f} s]", *words, flush=True)


def join(rank=0, size=1, path=None):
    group = Group(rank, size)
    group.join(dist.HashStore() if path is None else dist.FileStore(path, -1), DEVICE)
    say(f"rank {rank} joined: capturable={group.capturable}, direct={group._direct is not None}")
    return group


def window():
    group = join()
    pool = WindowPool(DEVICE, group.process_group)
    reserved = pool.reserve(2, 64 * 512 * 2)
    say("NCCL", torch.cuda.nccl.version(), "windows:", pool._nccl and pool._nccl._windows)
    assert group.capturable and pool.registered
    assert {w.start for w in pool._windows} == {memory.value for memory, _ in pool._nccl._windows}

    x, weight = (torch.randn(rows, 256, dtype=BF16, device=DEVICE) for rows in (64, 512))

    def step(rows):
        with pool.scope():
            part, total = pool.lease((rows, 512), BF16), pool.lease((rows, 512), BF16)
            torch.mm(x[:rows], weight.t(), out=part)
            pool.fence()
            group.all_reduce(part, total)
            return group.all_gather(total)[0]

    for rows in (64, 8):
        torch.testing.assert_close(step(rows), x[:rows] @ weight.t())
    say("reduced eagerly")
    graphs, captured = GraphPool(DEVICE), {}
    for rows in (64, 8):
        with reserved:
            captured[rows] = graphs.capture(lambda rows=rows: step(rows), full=True)
    with pool.scope():
        bystander = pool.lease((64, 512), BF16).fill_(7)
        for rows in (8, 64, 8):
            x.normal_()
            captured[rows].replay()
            torch.testing.assert_close(captured[rows].output, x[:rows] @ weight.t())
        assert (bystander == 7).all()
    say("replayed", pool.counts())
    assert pool.registered and pool.counts() == {"free": 4, "leased": 0, "quarantined": 0}
    with pytest.raises(CaptureError, match="only reserved windows"):
        graphs.capture(lambda: step(8))

    # A window that is released on one stream is not written on another until that is done.
    seen, other = torch.zeros(1024, device=DEVICE), torch.cuda.Stream()
    with pool.scope():
        first = pool.lease((1024,), torch.float32).fill_(1)
        torch.cuda._sleep(200_000_000)
        seen.copy_(first)
    with torch.cuda.stream(other), pool.scope():
        assert pool.lease((1024,), torch.float32).fill_(2).data_ptr() == first.data_ptr()
    torch.cuda.synchronize()
    assert (seen == 1).all()
    say("released in stream order")
    for each in (graphs, pool, group):
        each.close()


def one_shot_streams():
    """Each rank is a stream of this process, so the ranks do run at the same time."""
    for ranks, width, dtype, kind in ((4, 2880, BF16, "none"), (3, 512, torch.float32, "group")):
        streams = [torch.cuda.Stream() for _ in range(ranks)]

        def connect(ranks=ranks, width=width, dtype=dtype):
            size = mailbox_bytes(ranks, width, dtype)
            boxes = [torch.zeros(size, dtype=torch.uint8, device=DEVICE) for _ in range(ranks)]
            return [OneShot(r, [b.data_ptr() for b in boxes], DEVICE, boxes) for r in range(ranks)]

        # Alone, a rank gives up. This also loads the kernel and gives each stream its memory,
        # either of which could otherwise wait for a rank that is spinning.
        for rank, stream in enumerate(streams):
            alone, case = connect()[rank], Sum(0, ranks, 64, width, dtype, DEVICE, kind)
            alone.patience = 1000
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                outs = [alone(*case.args[rank]) for _ in range(12)]
            torch.cuda.synchronize()
            assert case.args[rank][0].isnan().all()
            with pytest.raises(CollectiveError, match=f"Rank {int(rank == 0)} never"):
                alone.check()
            del outs
        say(ranks, "ranks: each gives up alone")

        ends, outs = connect(), []
        cases = [
            Sum(turn, ranks, rows, width, dtype, DEVICE, kind)
            for turn, rows in enumerate((1, 16, 16, 3, 32, 1, 1, 7, 32, 32))
        ]
        torch.cuda.synchronize()
        for case in cases:
            for rank in torch.randperm(ranks).tolist():
                ends[rank].patience = PATIENCE
                with torch.cuda.stream(streams[rank]):
                    outs.append((case, rank, ends[rank](*case.args[rank])))
        torch.cuda.synchronize()
        say("turns:", [end._turns[:8].tolist() for end in ends], [int(e._alarm) for e in ends])
        for case, rank, out in outs:
            case.check(rank, out)


def tactics():
    """All three at world size 1: tuned, chosen from the cache, and replayed behind a GEMM."""
    group, width = join(), 1024
    reduce = AllReduce(group, 128, width, BF16, tuning=True)
    say("windows:", reduce.pool.registered, "symmetric memory:", reduce.one_shot is not None)
    with torch.inference_mode(), ops.tuning(agree=group.maximum) as session:
        reduce.tune()
    for result in session.results:
        say(result.bucket, result.winner, result.times_us, result.failures)
    for result in session.results:
        small = {"one_shot"} if result.bucket <= 64 else set()
        assert set(result.times_us) == {"nccl", "window", *small}
    later = AllReduce(group, 128, width, BF16)
    assert all(later.chosen[result.bucket] == result.winner for result in session.results)
    later.close()

    reserved, graphs = reduce.reserve(128), GraphPool(DEVICE)
    eye = torch.eye(width, dtype=BF16, device=DEVICE)
    for tactic, kind in zip(
        (*reduce.tunable.tactics, reduce.tunable.tactics[2]), SCALES, strict=True
    ):
        cases = [Sum(seed, 1, 8, width, BF16, DEVICE, kind) for seed in range(4)]
        residual, x, weight, eps, scale = static = cases[0].args[0]

        def step(tactic=tactic, static=static):
            with reduce.pool.scope():
                linear_into(part := reduce.new_part(8), static[1], eye, None)
                return tactic.run(static[0], part, *static[2:])

        cases[0].check(0, step())
        with reserved:
            graph = graphs.capture(step, full=True)
        for case in cases[1:]:
            for target, source in zip((residual, x, weight), case.args[0], strict=False):
                target.copy_(source)
            case.args[0] = residual, x, weight, eps, scale
            graph.replay()
            case.check(0, graph.output)
        say(tactic.name, kind, "replayed")
    reduce.check()
    for each in (graphs, reduce, group):
        each.close()


def one_shot_processes(rank="0", path=None):
    """Two processes take turns on the card, and meet in PyTorch's symmetric memory."""
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    os.environ["TORCH_SYMM_MEM_DISABLE_MULTICAST"] = "1"
    rank, peer = int(rank), None
    if rank == 0:
        path = os.path.join(tempfile.mkdtemp(), "store")
        peer = subprocess.Popen([*sys.orig_argv, "1", path])
    group = join(rank, 2, path)
    end = OneShot.connect(group, 1024, BF16)
    assert end is not None, "symmetric memory was refused: see the line above"
    end.patience = 4 * PATIENCE
    alone = torch.zeros(mailbox_bytes(2, 1024, BF16), dtype=torch.uint8, device=DEVICE)
    warm = OneShot(rank, [alone.data_ptr()] * 2, DEVICE)
    warm.patience = 0
    warm(*Sum(0, 2, 1, 1024, BF16, DEVICE).args[rank])
    group.gather("compiled")
    for turn, rows in enumerate((1, 8, 64, 8, 8)):
        case = Sum(turn, 2, rows, 1024, BF16, DEVICE)
        case.check(rank, end(*case.args[rank]))
        say(f"rank {rank}, turn {turn}: right")
    end.check()
    group.gather("done")
    group.close()
    assert peer is None or peer.wait() == 0


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.dump_traceback_later(180)  # a minute before the test gives up
    logging.basicConfig(level=logging.INFO)
    torch.cuda.set_device(DEVICE)
    globals()[sys.argv[1]](*sys.argv[2:])
    say("passed")
