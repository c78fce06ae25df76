"""Other processes compile for the engine, and it does without them when they fail."""

import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tokenjet.core.compilers import Compilers, compilers_ahead, find_compilers

pytest.importorskip("triton")

COMPILE = """
import sys, time
from triton.compiler import code_generator
from tests.kernels.cases import CASES
from tests.kernels.compile_for import compiled
from tokenjet.core.compilers import Compilers
from tokenjet.kernels import launch

fate, front_ends, front_end = sys.argv[1], [], code_generator.ast_to_ttir
code_generator.ast_to_ttir = lambda *a, **k: front_ends.append(1) or front_end(*a, **k)
if fate == "missing":
    sys.executable = "/no/python"
launch._compilers.set(pool := Compilers(4))
while fate == "sound" and not pool.are_ready():
    time.sleep(0.05)
calls = [CASES[name]() for name in sys.argv[2:]]
kernels = [kernel for call in calls for kernel in compiled(90, call.kernel, *call.args)]
pool.close()
assert kernels and all(kernel.asm["cubin"] for kernel in kernels)
print(len(front_ends) / len(kernels))
"""


def started(count):
    workers = Compilers(count)
    while not workers.are_ready():
        time.sleep(0.05)
    return closing(workers)


@pytest.mark.parametrize(("fate", "share_compiled_here"), [("sound", 0), ("missing", 1)])
def test_a_kernel_comes_from_a_worker_or_else_is_compiled_here(tmp_path, fate, share_compiled_here):
    env = os.environ | dict(TRITON_CACHE_DIR=str(tmp_path), TRITON_INTERPRET="0")
    command = [sys.executable, "-c", COMPILE, fate, "add-norm", "gluon-stream-one"]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, env=env, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == share_compiled_here


def test_no_call_hangs_or_raises_and_no_process_outlives_the_pool(tmp_path):
    before = set(psutil.Process().children(recursive=True))
    with started(4) as workers:
        workers.run(int, "it raises")
        workers.run(lambda: "it cannot be sent")
        workers.run(os._exit, 1)
        paths = [tmp_path / name for name in "abcd"]
        for path in paths:  # the workers take turns, and the last is dead
            workers.run(Path.touch, path)
        assert [path.exists() for path in paths] == [True, True, True, False]
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_pool_that_is_closed_while_it_starts_leaves_no_process():
    before = set(psutil.Process().children(recursive=True))
    with closing(Compilers(4)) as workers:
        assert set(psutil.Process().children(recursive=True)) <= before
        assert not workers.are_ready()
        assert set(psutil.Process().children()) - before
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_closing_is_final_and_waits_for_no_fork_that_holds_its_sockets():
    with started(4) as workers:
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(300,))
        fork.start()
    assert fork.is_alive()
    fork.kill()
    fork.join()
    before = set(psutil.Process().children())
    assert not workers.are_ready()
    workers.run(int)
    assert set(psutil.Process().children()) <= before


def test_few_cores_start_no_process():
    before = set(psutil.Process().children())
    with closing(Compilers(3)) as workers:
        assert not workers.are_ready()
        assert set(psutil.Process().children()) <= before


def test_workers_that_were_made_ahead_are_found_only_inside_their_block():
    with compilers_ahead("tokenjet.runner") as workers:
        assert find_compilers() is workers
        workers.close()
        assert not find_compilers().closed
    assert find_compilers() is not workers
