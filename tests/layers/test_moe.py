"""Experts give one answer, whether or not the step is fused and wherever the shared one is."""

from dataclasses import replace

import pytest
import torch

from tests import tiny
from tests.kernels.checks import error
from tests.runner.test_runner import interpreted  # noqa: F401
from tokenjet.checkpoint.build import build_decoder
from tokenjet.checkpoint.loader import Loader
from tokenjet.source import open_model

GEMMA = dict(enable_moe_block=True, num_experts=12, top_k_experts=3, moe_intermediate_size=32)
MODELS = {"deepseek_v3": {}, "qwen3_5_moe_text": {}, "gemma4_text": GEMMA}


def last_layer(folder, dtype, device="cpu", **options):
    with Loader(open_model(folder), dtype, torch.device(device), **options) as loader:
        return build_decoder(loader, 16).layers[-1]


def run(layer, mlp, tokens):
    """The residual and the output of live tokens, ahead of one that pads them."""
    torch.manual_seed(0)
    like = layer.mixer.out.weight.values
    residual, delta = torch.randn(2, tokens + 1, len(like)).to(like)
    slots = torch.arange(tokens - 1, -2, -1, dtype=torch.int32, device=like.device)
    out = mlp(layer.mlp_norm, residual, delta, slots).float()
    return torch.cat((residual.float(), out.sum(1) if out.dim() == 3 else out))[:-1]


def fusing(mlp):
    if hasattr(mlp, "moe"):
        return replace(mlp, moe=fusing(mlp.moe))
    return replace(mlp, fuses_norm=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", MODELS)
def test_a_fused_step_matches_the_plain_one(tmp_path, request, family, device):
    folder = tiny.plain(tmp_path, family, **MODELS[family]).folder
    plain, layer = last_layer(folder, torch.float16), last_layer(folder, torch.float16, device)
    expected, fused = run(plain, plain.mlp, 3), layer.mlp
    if device == "cpu":
        request.getfixturevalue("interpreted")
        fused = fusing(fused)
    assert getattr(fused, "moe", fused).fuses(expected[:4].to(device, torch.float16))
    assert error(run(layer, fused, 3), expected) < 3e-3


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe_text"])
def test_a_shared_expert_follows_the_routed_ones_unless_adapters_need_it(tmp_path, family):
    folder = tiny.plain(tmp_path, family).folder
    stacked, apart = (last_layer(folder, torch.float32, adapted=on) for on in (False, True))
    assert stacked.mlp.shared is None and apart.mlp.shared is not None
    assert error(run(stacked, stacked.mlp, 5), run(apart, apart.mlp, 5)) < 1e-5
