"""What is not applied is refused by name, and the engine goes on."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.lora.adapting import CPU, EVERYTHING, adapter, generate, worst_error
from tokenjet import LoRARequest
from tokenjet.core.errors import RequestError

Q = "base_model.model.model.layers.0.self_attn.q_proj"
PROMPT = {"prompt_token_ids": [1, 2]}
EXPERTS = dict(num_experts=4, top_k_experts=2, moe_intermediate_size=32)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refusals")
    model = tiny.plain(folder / "model")
    with model.llm(**CPU) as llm:
        yield model, llm, adapter(model, folder / "good", EVERYTHING)


def configured(**changes):
    def spoil(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return spoil


def holding(changes):
    def spoil(folder):
        tensors = load_file(path := folder / "adapter_model.safetensors") | changes
        save_file({name: t.clone() for name, t in tensors.items() if t is not None}, path)

    return spoil


def renamed(name, to):
    return lambda folder: (folder / name).rename(folder / to)


SPOILED = {
    "use_dora": configured(use_dora=True),
    "modules_to_save": configured(modules_to_save=["lm_head"]),
    r"q_proj\.base_layer\.bias": holding({f"{Q}.base_layer.bias": torch.ones(64)}),
    "pissa": configured(init_lora_weights="pissa"),
    "IA3": configured(peft_type="IA3"),
    "Set max_lora_rank=32": configured(r=32),
    "lora_alpha is 'much'": configured(lora_alpha="much"),
    "lora_alpha is missing": configured(lora_alpha=None),
    "regular expressions": configured(rank_pattern={"(": 4}),
    r"layers\.2\.mlp\.up_proj, which this model lacks": holding(
        {"base_model.model.model.layers.2.mlp.up_proj.lora_A.weight": torch.ones(4, 64)}
    ),
    "routed experts is not supported": holding(  # as peft saved them under transformers 4
        {"base_model.model.model.layers.0.mlp.experts.3.up_proj.lora_A.weight": torch.ones(4, 64)}
    ),
    r"shape \[4, 65\]": holding({f"{Q}.lora_A.weight": torch.ones(4, 65)}),
    "only one matrix": holding({f"{Q}.lora_B.weight": None}),
    "not finite": holding({f"{Q}.lora_A.weight": torch.full((4, 64), torch.nan)}),
    "lora_magnitude_vector": holding({f"{Q}.lora_magnitude_vector": torch.ones(64)}),
    "nor the model's own": holding(
        {"base_model.model.lm_head.base_layer.weight": torch.ones(tiny.VOCAB, 64)}
    ),
    "cut off": lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"\xff" * 20),
    "pickled": renamed("adapter_model.safetensors", "adapter_model.bin"),
    "not a folder with adapter_config": shutil.rmtree,
}


@pytest.mark.parametrize("message", SPOILED)
def test_a_bad_adapter_is_refused_by_name(running, tmp_path, message):
    model, llm, good = running
    SPOILED[message](folder := shutil.copytree(good.request.lora_path, tmp_path / "bad"))
    with pytest.raises(RequestError, match=f"Prompt at index 1: .*{message}"):
        llm.generate([PROMPT] * 2, lora_request=[good.request, LoRARequest("bad", 2, folder)])
    assert worst_error(model, generate(llm, tiny.prompts(5), [good]), [good]) < 1e-3
    assert len(llm._client.core._runner.adapters._packed) == 1


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("deepseek_v3", {}, "routed experts or routers"),
        ("qwen3_5_moe_text", {}, "a shared expert's gate"),
        ("gemma4_text", dict(enable_moe_block=True, **EXPERTS), "routers"),
    ],
)
def test_all_linear_beside_experts_is_refused_with_targets_that_work(
    tmp_path, family, config, cause
):
    model = tiny.plain(tmp_path / "model", family, **config)
    whole = adapter(model, tmp_path / "whole", "all-linear")
    with model.llm(**CPU) as llm:
        with pytest.raises(RequestError, match=f"LoRA on {cause}.*merge_and_unload") as refusal:
            llm.generate(PROMPT, lora_request=whole.request)
        targets = re.search(r'target_modules=r"(.*)"', str(refusal.value))[1]
        each = [adapter(model, tmp_path / "advised", targets)]
        assert worst_error(model, generate(llm, tiny.prompts(5), each), each) < 1e-3


def test_a_config_with_a_bom_and_crlf_is_the_same_adapter(running, tmp_path):
    _, llm, good = running
    config = shutil.copytree(good.request.lora_path, tmp_path / "saved") / "adapter_config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    loras = [good.request, LoRARequest("saved", 2, config.parent)]
    llm.generate([PROMPT] * 2, lora_request=loras)
    assert len({loaded.adapter.digest for loaded in llm._adapters.named.values()}) == 1
    llm._adapters.unload(loras[1].lora_path)


def test_wrong_arguments_are_named(running):
    model, llm, good = running
    with pytest.raises(RequestError, match=r"must be a tokenjet\.LoRARequest, not str"):
        llm.generate(PROMPT, lora_request="adapter")
    with pytest.raises(RequestError, match="1 prompts and 2 lora_request"):
        llm.generate(PROMPT, lora_request=[None, None])
    with pytest.raises(RequestError, match="lora_int_id"):
        LoRARequest("a", 0, "path")
    with model.llm(device="cpu") as plain, pytest.raises(RequestError, match="enable_lora=True"):
        plain.generate(PROMPT, lora_request=good.request)
