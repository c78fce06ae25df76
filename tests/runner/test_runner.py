"""The GPU's path without a GPU: Triton's interpreter for kernels, and re-running for graphs."""

import os
from dataclasses import replace
from itertools import pairwise, product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests import tiny
from tokenjet import ops
from tokenjet.layers import moe
from tokenjet.runner import warm_up
from tokenjet.runner.graphs import Decodes, GraphKey, graph_keys, pad


class Rerun:
    """A graph that runs its callable again, on the padded shapes that a real one would replay."""

    def __init__(self, function, full=False):
        self._function = function

    def replay(self):
        self.output = self._function()


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def runner_of(llm):
    return llm._client.core._runner


def with_graphs(llm, monkeypatch):
    """A GPU has real ones already."""
    runner = runner_of(llm)
    if runner.setup.device.type == "cpu":
        pool = SimpleNamespace(capture=Rerun, close=lambda: None)
        monkeypatch.setattr("tokenjet.runner.runner.GraphPool", lambda device: pool)
        runner.capture(graph_keys(runner.setup, 64, runner.drafts))
    return runner


def replays(runner):
    """The list to which the key of each graph is added as it is replayed."""
    keys = []
    for key, graph in runner._graphs.items():
        graph.replay = lambda key=key, replay=graph.replay: (keys.append(key), replay())
    return keys


@pytest.fixture
def interpreted(monkeypatch):
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("this process compiles its kernels for the GPU")
    from tests.kernels import interpreter

    interpreter.install(monkeypatch)
    swapped = [
        (op, dict(op._kernels))
        for op in ops.registered_ops()
        if ".kernels." in str(op.reference.__module__)
    ]
    for op, kernels in swapped:
        op.register_kernel("cpu", kernels["cuda"])
    yield
    for op, kernels in swapped:
        op._kernels = kernels
        op._bind()


@pytest.mark.parametrize("device", DEVICES)
def test_every_step_is_one_graph_whose_padding_writes_nothing(tmp_path, monkeypatch, device):
    model = tiny.plain(tmp_path, "llama")
    settings = dict(max_num_seqs=8, max_num_batched_tokens=24, kv_cache_memory_bytes=1 << 22)
    with model.llm(dtype="float32", device=device, **settings) as llm:
        runner = with_graphs(llm, monkeypatch)
        keys, runner.forward = replays(runner), mock.Mock(wraps=runner.forward)
        with torch.inference_mode():
            last_blocks = [cache.pages[-1].fill_(5) for cache in runner.caches]
        outputs = tiny.generate(llm, tiny.prompts(3, 9, 45)) + tiny.generate(llm, tiny.prompts(21))
        assert all((block == 5).all() for block in last_blocks)
    assert len(keys) == runner.forward.call_count
    assert {(4, False), (8, True), (1, True)} <= {(key.sequences, key.prompts) for key in keys}
    assert model.errors(outputs).max() < 1e-3


def answer_on_a_shared_prefix(tmp_path, monkeypatch, device):
    """Three requests share 64 tokens, and decode beside one that does not."""
    monkeypatch.setattr("tokenjet.scheduler.scheduler.FEWEST_SAVED_READS", 128)
    model, (prefix, *rest) = (
        tiny.plain(tmp_path, "qwen3", num_hidden_layers=1),
        tiny.prompts(64, 2, 9, 3, 30),
    )
    settings = dict(max_num_seqs=4, max_num_batched_tokens=96, kv_cache_memory_bytes=1 << 22)
    with model.llm(dtype="float32", device=device, **settings) as llm:
        keys = replays(with_graphs(llm, monkeypatch))
        outputs = tiny.generate(llm, [prefix + own for own in rest[:3]] + rest[3:], max_tokens=3)
    assert GraphKey(4, 4, False, Decodes.SHARED) in keys
    assert model.errors(outputs).max() < 1e-3


def test_a_shared_prefix_changes_no_answer(tmp_path, monkeypatch, interpreted):
    answer_on_a_shared_prefix(tmp_path, monkeypatch, "cpu")


@pytest.mark.gpu
def test_a_shared_prefix_changes_no_answer_on_a_gpu(tmp_path, monkeypatch):
    answer_on_a_shared_prefix(tmp_path, monkeypatch, "cuda")


def test_a_decode_starts_at_the_length_that_the_device_holds(tmp_path):
    def with_upper_bounds(plan):
        forward(replace(plan, starts=plan.starts + 3 * (plan.starts > 0)))

    model = tiny.plain(tmp_path, "llama")
    with model.llm(dtype="float32", device="cpu") as llm:
        runner = runner_of(llm)
        forward, runner.forward = runner.forward, with_upper_bounds
        outputs = tiny.generate(llm, tiny.prompts(5), 6)
    assert model.errors(outputs).max() < 1e-3


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_the_triton_kernels_run_a_whole_model(tmp_path, monkeypatch, interpreted, family):
    model = tiny.plain(tmp_path, family)
    settings = dict(dtype="float32", device="cpu", max_num_seqs=4, max_num_batched_tokens=16)
    with model.llm(**settings) as llm:
        with_graphs(llm, monkeypatch)
        outputs = tiny.generate(llm, tiny.prompts(3, 18, 1), max_tokens=3)
    assert model.errors(outputs).max() < 1e-3


def test_fused_layers_are_as_accurate_as_plain_ones(tmp_path, monkeypatch, interpreted):
    model = tiny.mxfp4(tmp_path, num_local_experts=16, num_experts_per_tok=2, num_hidden_layers=2)
    spy = mock.Mock(wraps=moe.fused_moe)
    monkeypatch.setattr(moe, "fused_moe", spy)
    errors = []
    for fused in (False, True):
        with model.llm(dtype="bfloat16", device="cpu", max_num_seqs=2) as llm:
            runner = runner_of(llm)
            layers = [replace(x, mlp=replace(x.mlp, fuses_norm=fused)) for x in runner.model.layers]
            runner.model = replace(runner.model, layers=tuple(layers))
            errors.append(model.errors(tiny.generate(llm, tiny.prompts(1, 1), max_tokens=3)).mean())
    assert spy.call_count == 3 * len(layers)
    assert errors[1] <= 1.25 * errors[0]


@pytest.mark.parametrize(("width", "most"), [(64, 8192), (2048, 4096), (2880, 2048), (8192, 2048)])
def test_narrower_models_have_graphs_for_longer_steps(width, most):
    keys = graph_keys(SimpleNamespace(max_seqs=8, max_tokens=16384), width)
    sizes = sorted({key.tokens for key in keys})
    assert sizes[-1] == most
    assert all(a < b <= 1.125 * a for a, b in pairwise(sizes) if a >= 512)


@pytest.mark.parametrize("most", [1, 5, 300])
def test_every_step_within_the_limit_has_a_graph(most):
    keys = graph_keys(SimpleNamespace(max_seqs=most, max_tokens=2048), 4096)
    for count, decodes in product(range(1, most + 1), Decodes):
        for tokens in (count, count + 1, 2048):
            step = GraphKey(tokens, count, tokens > count, decodes)
            assert (key := pad(step, keys)) in keys and key.covers(step)


def test_warming_up_reaches_the_largest_step_and_leaves_the_engine_right(tmp_path):
    model = tiny.plain(tmp_path, "gpt_oss", num_hidden_layers=6)
    settings = dict(
        dtype="float32", device="cpu", max_num_seqs=5, max_num_batched_tokens=70, max_model_len=40
    )
    with model.llm(**settings) as llm, torch.inference_mode():
        runner = runner_of(llm)
        assert len(runner.model.abridged().layers) == 3
        assert warm_up.run_step(runner, 70, costliest=True).counts.sum() == 70
        warm_up.run_every_size(runner)
        outputs = tiny.generate(llm, tiny.prompts(3, 19))
    assert model.errors(outputs).max() < 1e-3


@pytest.mark.parametrize("device", DEVICES)
def test_a_decode_step_like_the_last_sends_nothing(tmp_path, monkeypatch, device):
    model = tiny.plain(tmp_path, "llama")
    settings = dict(max_num_seqs=4, max_num_batched_tokens=24, kv_cache_memory_bytes=1 << 22)
    with model.llm(dtype="float32", device=device, **settings) as llm:
        state = with_graphs(llm, monkeypatch).state
        state._first = copies = mock.Mock(wraps=state._first)
        outputs = tiny.generate(llm, tiny.prompts(5), max_tokens=20)
    assert copies.call_count == 4  # the prompt, the first decode, a new block, and the step after
    assert model.errors(outputs).max() < 1e-3
