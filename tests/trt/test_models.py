import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

from examples import trt_static_cache as example
from tests.trt.checks import agree
from tokenjet import trt

SIZES = dict(vocab_size=100, hidden_size=32, num_hidden_layers=1, num_attention_heads=4)
GROUPED = dict(intermediate_size=48, num_key_value_heads=2)
CONFIGS = {
    "llama": GROUPED | dict(num_hidden_layers=2),
    "qwen3": GROUPED | dict(head_dim=16),
    "gpt2": {},
}


def random_model(family, **options):
    config = transformers.AutoConfig.for_model(
        family, initializer_range=0.2, **SIZES | CONFIGS[family] | options
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("family", CONFIGS)
@torch.no_grad()
def test_a_decoder_with_a_static_cache_is_one_engine(family):
    model = random_model(family)
    program = example.compile_step(model)
    assert (program.report.num_engines, program.report.fallback) == (1, [])

    for batch, length in (1, 7), (4, 3):
        ours = example.empty_cache(model.config, batch)
        theirs = transformers.StaticCache(model.config, max_cache_len=example.CACHE_LEN)
        ids = torch.randint(100, (batch, length))
        for _ in range(6):  # a prefill and five decodes
            expected = model(ids, **{example.Step(model).cache_argument: theirs}).logits
            torch.testing.assert_close(program.evaluate(ids, *ours), expected)
            ids = expected[:, -1:].argmax(-1)
        torch.testing.assert_close(ours[1], [layer.keys for layer in theirs.layers])


@torch.no_grad()
def test_the_export_wrapper_of_transformers_keeps_its_cache_in_the_program():
    model = random_model("llama")
    model.generation_config = transformers.GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": 16},
    )
    length = Dim("length", min=1, max=16)
    exported = torch.export.export(
        TorchExportableModuleWithStaticCache(model),
        (),
        {"input_ids": torch.zeros(1, 3).long(), "cache_position": torch.arange(3)},
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
    )
    program, ids = trt.compile(exported, require_full=True), torch.randint(100, (1, 9))
    steps = [
        program.evaluate(cache_position=at, input_ids=ids[:, at])
        for at in torch.arange(9).split([4, 1, 1, 1, 1, 1])
    ]
    torch.testing.assert_close(torch.cat(steps, 1), model(ids, use_cache=False).logits)


def test_a_padded_batch_with_eager_attention_returns_the_models_own_output_type(tmp_path):
    model = random_model("llama", attn_implementation="eager", use_cache=False, num_hidden_layers=1)
    dims = {0: Dim("batch", max=4), 1: Dim.DYNAMIC(max=16)}
    args = torch.zeros(2, 5).long(), torch.ones(2, 5).long()
    program = trt.compile(model, args, (dims, dims), require_full=True)
    ids, mask = torch.randint(100, (3, 9)), torch.arange(9) >= torch.tensor([[0], [2], [5]])
    program.save(tmp_path / "program")
    assert trt.load(tmp_path / "program").evaluate(ids, mask.long()).logits.shape == (3, 9, 100)
    agree(program, model, (ids, mask.long()))


def mlp():
    layers = nn.Linear(6, 16), nn.GELU(), nn.Dropout(), nn.LayerNorm(16), nn.Linear(16, 3)
    return nn.Sequential(*layers, nn.Softmax(-1)), [6]


def convnet():
    first = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(8, 4, 3, stride=2), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*first, *second, nn.Linear(4, 3), nn.LogSoftmax(-1)), [3, 16, 16]


@pytest.mark.parametrize("make", [mlp, convnet])
def test_plain_networks(make):
    model, shape = make()
    model(torch.randn(4, *shape) + 1)  # moves the running statistics
    dims = ({0: Dim("batch", min=1, max=8)},)
    program = trt.compile(model.eval(), (torch.randn(2, *shape),), dims, require_full=True)
    for batch in 1, 3, 8:
        agree(program, model, (torch.randn(batch, *shape),))
