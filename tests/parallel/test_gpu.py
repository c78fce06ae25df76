"""What one card can show. All scenarios start together, each in a process of its own."""

import json
import statistics
from contextlib import ExitStack

import pytest

from tests import tiny
from tests.parallel.processes import Python
from tests.parallel.script import assert_close, every_kind_of_step, printed

pytestmark = pytest.mark.gpu

SIZES = dict(hidden_size=256, intermediate_size=384, head_dim=64, max_position_embeddings=1024)
SMALL = dict(max_num_seqs=4, max_num_batched_tokens=32, kv_cache_memory_bytes=1 << 24)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    with ExitStack() as stack:

        def start(module, *args):
            cache = str(tmp_path_factory.mktemp("tactics"))
            env = dict(NCCL_DEBUG="WARN", TOKENJET_SHARE_GPU="1", TOKENJET_CACHE_DIR=cache)
            return stack.enter_context(Python("-m", f"tests.parallel.{module}", *args, **env))

        yield start


@pytest.fixture(scope="module")
def started(request, start, tmp_path_factory):
    """By the name of each selected test: what it waits for."""

    def engine(model, size, dtype):
        settings = SMALL | dict(device="cuda", dtype=dtype, tensor_parallel_size=size)
        return start("script", model.folder, json.dumps(settings), "long")

    jobs = {}
    for item in (item for item in request.session.items if item.module is request.module):
        if hasattr(item, "callspec"):
            jobs[item.name] = start("on_gpu", item.callspec.params["scenario"])
        elif "fp8" in item.name:
            config = dict(moe_intermediate_size=384, mlp_only_layers=[0])
            model = tiny.fp8(tmp_path_factory.mktemp("fp8"), "block", "qwen3_moe", **config)
            jobs[item.name] = model, engine(model, 2, "bfloat16")
        else:
            model = tiny.plain(tmp_path_factory.mktemp("dense"), "qwen2", **SIZES)
            jobs[item.name] = [engine(model, size, "float32") for size in (1, 2)]
    return jobs


@pytest.fixture
def job(request, started):
    return started[request.node.name]


@pytest.mark.parametrize(
    "scenario", ["window", "one_shot_streams", "one_shot_processes", "tactics"]
)
def test_on_one_card(job, scenario):
    assert "passed" in job.finish()


def test_two_ranks_on_one_card_match_one(job):
    one, two = (printed(each.finish()) for each in job)
    assert_close(two[0] + two[1], one[0] + one[1])
    assert not job[1].survivors()


def test_two_ranks_in_fp8_and_bfloat16_are_as_accurate_as_one_on_the_cpu(job):
    model, two = job

    def scores(folder, dtype):
        with tiny.Tiny(folder, folder).llm(**SMALL, device="cpu", dtype=dtype) as llm:
            return every_kind_of_step(llm)[1]

    exact, on_cpu = scores(model.dequantized, "float32"), scores(model.folder, "bfloat16")
    on_gpu = printed(two.finish())[1]
    ours, theirs = (
        statistics.mean(abs(a - b) for (_, a), (_, b) in zip(found, exact, strict=True))
        for found in (on_gpu, on_cpu)
    )
    assert ours <= 1.5 * theirs
