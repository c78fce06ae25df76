"""The one-shot kernel without a GPU. `test_one_shot.py` runs this in a process of its own."""

import multiprocessing
import os
import sys

import pytest
import torch
import torch.distributed as dist

from tests.parallel.sums import SCALES, Sum
from tokenjet import ops
from tokenjet.kernels.prepare import prepare_inputs_triton
from tokenjet.parallel.all_reduce import AllReduce
from tokenjet.parallel.group import Group
from tokenjet.parallel.nccl import CollectiveError
from tokenjet.parallel.one_shot import OneShot, mailbox_bytes

CPU, RANKS, WIDTH = torch.device("cpu"), 3, 160


def mailboxes(dtype):
    size = mailbox_bytes(RANKS, WIDTH, dtype)
    return [torch.zeros(size, dtype=torch.uint8).share_memory_() for _ in range(RANKS)]


def end_of(rank, boxes):
    return OneShot(rank, [box.data_ptr() for box in boxes], CPU, boxes)


def _run_rank(rank, boxes, folder):
    for dtype in (torch.float32, torch.bfloat16):
        end = end_of(rank, boxes[dtype])
        if dtype == torch.bfloat16:  # the turns wrap around on the way
            end._turns[:64] = 2**31 - 3
        for turn, (rows, kind) in enumerate(zip((2, 1, 3, 3, 1), (*SCALES, "none"), strict=True)):
            case = Sum(turn, RANKS, rows, WIDTH, dtype, kind=kind)
            case.check(rank, end(*case.args[rank]))
        end.check()

    group = Group(rank, RANKS)
    group.join(dist.FileStore(os.path.join(folder, "store"), -1), CPU)
    reduce = AllReduce(group, 1, WIDTH, torch.float32, tuning=True)
    reduce.one_shot = end_of(rank, boxes["tuned"])
    with ops.tuning(agree=group.maximum) as session:
        reduce.tune()
    (result,) = session.results
    assert set(result.times_us) == {"nccl", "one_shot"}, result
    assert group.gather(reduce.chosen[1]) == [result.winner] * RANKS


def lookup_args():
    """A rank passes the input kernel one column of integers in place of embeddings."""
    ids, rows, lengths, offsets, last = (
        torch.tensor(values, dtype=torch.int32) for values in ([5, 2, -1, 0], [0], [3], [0, 3], [7])
    )
    table = torch.arange(2**24 + 1, 2**24 + 9, dtype=torch.int32)[:, None]
    return ids, rows, lengths, offsets, last, torch.zeros((1, 1, 4), dtype=torch.int32), table, 16


def sums(folder):
    """Each rank is a process, and the interpreter's atomics act on their shared memory."""
    from tests.kernels import interpreter

    interpreter.install(pytest.MonkeyPatch())
    found = prepare_inputs_triton(*lookup_args())[0]
    assert found.view(-1).tolist() == [2**24 + 6, 2**24 + 3, 2**24 + 8, 0]

    alone, case = end_of(0, mailboxes(torch.float32)), Sum(0, RANKS, 2, WIDTH, torch.float32)
    alone.patience = 3
    assert alone(*case.args[0]).isnan().all()
    with pytest.raises(CollectiveError, match="Rank 1 never reached"):
        alone.check()

    boxes = {dtype: mailboxes(dtype) for dtype in (torch.float32, torch.bfloat16)}
    boxes["tuned"] = mailboxes(torch.float32)
    for box in boxes[torch.bfloat16]:
        box[: 4 * 64 * RANKS].view(torch.int32).fill_(2**31 - 3)
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=_run_rank, args=(r, boxes, folder)) for r in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * RANKS


def compiles():
    from tests.kernels.compile_for import compiled

    assert compiled(90, prepare_inputs_triton, *lookup_args())
    for capability, ranks, kind in (
        (90, 8, "none"),
        (90, 1, "group"),
        (80, 2, "none"),
        (89, 3, "static"),
        (100, 2, "token"),
        (120, 2, "none"),
    ):
        args = Sum(0, 1, 2, 4096, torch.bfloat16, kind=kind).args[0]
        (kernel,) = compiled(capability, OneShot(0, [0] * ranks, CPU), *args)
        ptx = kernel.asm["ptx"]
        assert kernel.asm["cubin"] and ".sys.release.exch" in ptx and ".sys.acquire" in ptx
        assert ptx.count("ld.global.cg.v4") == ranks, "a thread must move 16 bytes at once"
        assert ("griddepcontrol.wait" in ptx) == (capability >= 90)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
