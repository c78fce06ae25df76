"""Every family and weight format, split over ranks."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests import tiny
from tests.parallel.threads import llm_on_threads
from tokenjet import SamplingParams
from tokenjet.checkpoint import Loader, Shard, build_decoder
from tokenjet.checkpoint.files import TensorFiles, read_together
from tokenjet.core.errors import SettingError
from tokenjet.parallel import collect_tensors
from tokenjet.quant.stored import Share
from tokenjet.runner import warm_up
from tokenjet.runner.graphs import graph_keys
from tokenjet.source import open_model

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
FP8_EXPERTS = dict(skip=ATTENTION, moe_intermediate_size=320, num_experts=4)
SIZES = pytest.mark.parametrize("size", [2, 4])


def answers(llm, lengths=(7, 30, 1)):
    with llm:
        return tiny.generate(llm, tiny.prompts(*lengths), 3, prompt_logprobs=2)


def alone(model, **settings):
    return model.llm(dtype="float32", device="cpu", **settings)


@SIZES
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_matches_transformers(tmp_path, family, size):
    # Two KV heads for four ranks, and sizes that leave the last rank less, or nothing.
    model = tiny.plain(tmp_path, family, vocab_size=259, intermediate_size=72)
    outputs = answers(llm_on_threads(model, size, max_num_batched_tokens=16))
    assert model.errors(outputs).max() < 1e-3


def test_three_ranks_match_transformers(tmp_path):
    model = tiny.plain(tmp_path, "qwen3", num_attention_heads=6, num_key_value_heads=3)
    assert model.errors(answers(llm_on_threads(model, 3))).max() < 1e-3


@SIZES
def test_mxfp4_splits_between_its_groups(tmp_path, size, monkeypatch):
    monkeypatch.setattr("tokenjet.checkpoint.loader._CHUNK_BYTES", 1000)
    model = tiny.mxfp4(tmp_path, intermediate_size=160, num_local_experts=4)
    assert model.errors(answers(llm_on_threads(model, size), [9])).max() < 1e-3


def test_experts_saved_as_one_tensor_match(tmp_path):
    tiny.random_model("mixtral").save_pretrained(tmp_path, save_original_format=False)
    model = tiny.Tiny(tmp_path, tmp_path)
    assert model.errors(answers(llm_on_threads(model, 2))).max() < 1e-3


@SIZES
def test_weight_only_fp8_experts_match_transformers(tmp_path, size):
    model = tiny.weight_only_fp8(tmp_path, "qwen3_moe", **FP8_EXPERTS)
    assert model.errors(answers(llm_on_threads(model, size), [9])).max() < 1e-3


def test_experts_split_inside_a_group_of_inputs_are_as_accurate_as_on_one_rank(tmp_path):
    model = tiny.fp8(tmp_path, "static", "qwen3_moe", **FP8_EXPERTS)
    llms = alone(model), llm_on_threads(model, 2)
    one, two = (model.errors(answers(llm, [60] * 4)) for llm in llms)
    assert two.mean() < 1.25 * one.mean() and two.max() < 1.25 * one.max()


@SIZES
def test_experts_in_block_fp8_match_one_rank(tmp_path, size):
    model = tiny.fp8(tmp_path, "block", "qwen3_moe", **FP8_EXPERTS)
    one, several = (answers(llm, [9]) for llm in (alone(model), llm_on_threads(model, size)))
    assert (tiny.reported(one) - tiny.reported(several)).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("layout", "size", "head_size"),
    [("modelopt", 2, 64), ("static", 4, 64), ("block", 2, 64), ("block", 4, 128)],
)
def test_fp8_with_static_or_block_scales_matches_one_rank(tmp_path, layout, size, head_size):
    model = tiny.fp8(tmp_path, layout, head_dim=head_size, num_hidden_layers=1)
    one, several = (answers(llm, [4]) for llm in (alone(model), llm_on_threads(model, size)))
    assert (tiny.reported(one) - tiny.reported(several)).abs().max() < 1e-3


@pytest.mark.parametrize("stored", ["dynamic", "llama", "gpt_oss"])
def test_fp8_with_measured_scales_is_as_accurate_as_on_one_rank(tmp_path, stored):
    """Each rank measures its own slice of a row, and so rounds it differently, but no worse."""
    model = tiny.fp8(tmp_path, stored) if stored == "dynamic" else tiny.plain(tmp_path, stored)
    settings = {} if stored == "dynamic" else {"quantization": "fp8"}
    one, two = alone(model, **settings), llm_on_threads(model, 2, **settings)
    errors = [model.errors(answers(llm, [60] * 4)).mean() for llm in (one, two)]
    assert errors[1] < 1.25 * errors[0]


def test_a_size_that_would_split_an_fp8_block_is_refused(tmp_path):
    source = open_model(tiny.fp8(tmp_path, "block", num_hidden_layers=1).folder)
    loader = Loader(source, torch.float32, torch.device("cpu"), shard=Shard(1, 4))
    with pytest.raises(SettingError, match=r"blocks of 128. Use one of \[1, 2\]"), loader:
        build_decoder(loader, 8)


def test_a_rank_reads_and_holds_only_its_slice(tmp_path, monkeypatch):
    tiny.plain(tmp_path, "llama", num_key_value_heads=4, intermediate_size=128)

    def load(shard):
        with Loader(
            open_model(tmp_path), torch.float32, torch.device("cpu"), shard=shard
        ) as loader:
            read, stream = [], loader.stream
            loader.stream = lambda stored, write: (read.append(stored), stream(stored, write))
            monkeypatch.setattr(
                "tokenjet.checkpoint.loader.read_together",
                lambda batch, buffer: read.extend(batch) or read_together(batch, buffer),
            )
            model = build_decoder(loader, 1)
        matrices = [tensor for tensor in collect_tensors(model) if len(tensor) > 1 < tensor.dim()]
        read_bytes = sum(stored.size_bytes for stored in read if len(stored.shape) > 1)
        return read_bytes, sum(matrix.untyped_storage().nbytes() for matrix in matrices)

    assert tuple(4 * size for size in load(Shard(3, 4))) == load(Shard())


@pytest.mark.parametrize(("dim", "parts"), [(0, 1), (1, 1), (1, 2), (2, 1), (2, 2)])
@pytest.mark.parametrize("start", [0, 2, 5, 9])
def test_a_slice_is_that_of_the_tensor_padded_with_zeros(tmp_path, dim, parts, start):
    whole = torch.arange(1.0, 1 + 6 * 8 * 6).view(6, 8, 6).half()
    tiny.write_tensors(tmp_path, {"first": torch.ones(3), "x": whole})
    stored = TensorFiles([tmp_path / "model.safetensors"]).find("x")
    padded = [torch.cat([part, *[part * 0] * 4], dim) for part in whole.chunk(parts, dim)]
    expected = torch.cat([part.narrow(dim, start, 3) for part in padded], dim)
    found = stored.cut(dim, Share(start, 3), parts)
    assert found.read().equal(expected)
    assert found.read(range(1, 3), torch.ones(999, dtype=torch.uint8)).equal(expected[1:3])


def test_all_ranks_draw_what_one_rank_draws(tmp_path):
    model, prompts = tiny.plain(tmp_path, "qwen3"), tiny.prompts(5, 20)
    params = SamplingParams(n=2, seed=2**40, top_p=0.9, repetition_penalty=1.2, logit_bias={3: 2})
    drawn = []
    for llm in (alone(model), llm_on_threads(model, 2)):
        with llm:
            outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, False)
        drawn.append([choice.token_ids for output in outputs for choice in output.outputs])
    assert drawn[0] == drawn[1]


def test_the_rank_with_the_least_memory_sizes_the_cache(tmp_path):
    def vary(settings, rank):
        return replace(settings, kv_cache_memory_bytes=(1 << 20, 1 << 16)[rank])

    with llm_on_threads(tiny.plain(tmp_path), 2, vary) as llm:
        block_bytes = 2 * 2 * 16 * 16 * 4  # layers, K and V, tokens, one head's size, float32
        assert [runner.limits.num_blocks for runner in llm.runners] == [2**16 // block_bytes] * 2


def test_a_forward_pass_needs_two_windows_at_any_depth_and_gemms_write_into_them(tmp_path):
    with llm_on_threads(tiny.plain(tmp_path, num_hidden_layers=8), 2) as llm:
        reduce, leased = llm.runners[0].reduce, []
        all_reduce = reduce.group.all_reduce
        reduce.group.all_reduce = lambda x, out: (
            leased.append(reduce.pool.holds(x)),
            all_reduce(x, out),
        )
        tiny.generate(llm, tiny.prompts(9), 1)
        assert leased == [False] + [True] * 16  # the embeddings, then two for each layer
        assert reduce.pool.counts() == {"free": 2, "leased": 0, "quarantined": 0}


def test_ranks_warm_up_in_lockstep_and_graphs_lease_only_their_own_windows(tmp_path, monkeypatch):
    class Rerun:
        """Runs its callable when it is captured, and again in place of each replay."""

        def __init__(self, function, full):
            assert not full, "gloo cannot be captured"
            self._function = function
            function()

        def replay(self):
            self.output = self._function()

    @torch.inference_mode()
    def start_as_on_a_gpu(group):
        runner = llm.runners[group.rank]
        reduce, leased, keys = runner.reduce, [], graph_keys(runner.setup, 64)
        warm_up.run_every_size(runner)
        warm_up.run_step(runner, 20, costliest=True)
        with reduce.pool.scope():
            eager = {reduce.new_part(1).data_ptr() for _ in range(2)}
        runner.reserve_windows(keys)
        lease = reduce.pool.lease
        reduce.pool.lease = lambda *args: (leased.append(lease(*args)), leased[-1])[1]
        runner.capture(keys)
        assert leased and not eager & {tensor.data_ptr() for tensor in leased}
        assert reduce.pool.counts() == {"free": 4, "leased": 0, "quarantined": 0}

    graphs = SimpleNamespace(capture=Rerun, close=lambda: None)
    monkeypatch.setattr("tokenjet.runner.runner.GraphPool", lambda device: graphs)
    model = tiny.plain(tmp_path, "qwen3_moe", mlp_only_layers=[0], num_hidden_layers=3)
    with llm_on_threads(model, 2, max_num_seqs=2, max_num_batched_tokens=20) as llm:
        llm.ranks.each(start_as_on_a_gpu)
        outputs = [tiny.generate(llm, tiny.prompts(*n), 3) for n in ([5], [3, 30])]
    assert model.errors(outputs[0] + outputs[1]).max() < 1e-3
