"""Compiles a transformers Llama with a StaticCache to one TensorRT engine, and decodes with it."""

import inspect

import torch
from torch.export import Dim
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

from tokenjet import trt

CACHE_LEN = 32


class Step(torch.nn.Module):
    """The cache's tensors are arguments, so that its batch can be dynamic."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        # transformers is renaming this argument.
        names = inspect.signature(model.forward).parameters
        self.cache_argument = "cache" if "cache" in names else "past_key_values"

    def forward(self, input_ids, cached_tokens, keys, values):
        cache = StaticCache(self.model.config, max_cache_len=CACHE_LEN)
        for layer, k, v in zip(cache.layers, keys, values, strict=True):
            layer.lazy_initialization(k, v)
            layer.keys, layer.values, layer.cumulative_length = k, v, cached_tokens.clone()
        logits = self.model(input_ids, use_cache=True, **{self.cache_argument: cache}).logits
        cached_tokens += input_ids.shape[1]
        return logits


def empty_cache(config, batch):
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    keys, values = (
        [torch.zeros(batch, heads, CACHE_LEN, size) for _ in range(config.num_hidden_layers)]
        for _ in range(2)
    )
    return torch.tensor(0), keys, values


def compile_step(model):
    batch, length = Dim("batch", min=1, max=4), Dim("length", min=1, max=CACHE_LEN)
    by_layer = [{0: batch}] * model.config.num_hidden_layers
    return trt.compile(
        Step(model),
        (torch.zeros(2, 5, dtype=torch.int64), *empty_cache(model.config, 2)),
        dynamic_shapes=({0: batch, 1: length}, None, by_layer, by_layer),
        require_full=True,
    )


def main():
    config = LlamaConfig(
        vocab_size=100,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    program = compile_step(LlamaForCausalLM(config).eval())
    print(program.report)

    # On a card, move the tensors there and call `program(...)`.
    input_ids, cache = torch.tensor([[5, 6, 7]]), empty_cache(config, 1)
    for _ in range(5):
        input_ids = program.evaluate(input_ids, *cache)[:, -1:].argmax(-1)
        print(input_ids.item())


if __name__ == "__main__":
    main()
