"""EAGLE-3 as its paper defines it, in plain PyTorch without a cache, and its two file layouts."""

import json

import torch
import torch.nn.functional as F
from torch import nn

from tests import tiny

HEADS, KV_HEADS, SIZE, INNER, THETA, EPS = 4, 1, 16, 96, 10000.0, 1e-5
TAPS = (0, 1, 1)  # for a model of two layers


class Head(nn.Module):
    """Its parameters have the names of the original layout."""

    def __init__(
        self, width=64, vocab=tiny.VOCAB, own_embeddings=False, norm_first=False, newer=False
    ):
        """The `newer` form, EAGLE 3.1, norms each tap and the features that it feeds back."""
        super().__init__()
        torch.manual_seed(0)

        def linears(**shapes):
            return nn.ModuleDict({k: nn.Linear(*v, bias=False) for k, v in shapes.items()})

        def norm():
            made = nn.RMSNorm(width, EPS)
            nn.init.normal_(made.weight, 1, 0.2)
            return made

        q, kv = (2 * width, HEADS * SIZE), (2 * width, KV_HEADS * SIZE)
        wide, narrow = (width, INNER), (INNER, width)
        self.midlayer = nn.ModuleDict(
            dict(
                self_attn=linears(q_proj=q, k_proj=kv, v_proj=kv, o_proj=(HEADS * SIZE, width)),
                mlp=linears(gate_proj=wide, up_proj=wide, down_proj=narrow),
                input_layernorm=norm(),
                hidden_norm=norm(),
                post_attention_layernorm=norm(),
            )
        )
        self.fc, self.lm_head = linears(fc=(3 * width, width), head=(width, vocab)).values()
        self.norm, self.norm_first = norm(), norm_first
        self.embed_tokens = nn.Embedding(tiny.VOCAB, width) if own_embeddings else None
        self.target_ids = torch.randperm(tiny.VOCAB)[:vocab].sort().values
        self.fc_norm = nn.ModuleList(norm() for _ in range(3 * newer))

    def forward(self, features, next_ids, embeddings):
        """The logits and the next features, for `features [..., n, width]` from position 0."""
        layer, attention = self.midlayer, self.midlayer.self_attn
        normed = layer.hidden_norm(features)
        tokens = layer.input_layernorm((self.embed_tokens or embeddings)(next_ids))
        x = torch.cat((tokens, normed), -1)
        q, k, v = (
            attention[f"{part}_proj"](x).unflatten(-1, (-1, SIZE)).transpose(-2, -3)
            for part in "qkv"
        )
        y = F.scaled_dot_product_attention(_turn(q), _turn(k), v, is_causal=True, enable_gqa=True)
        x = attention.o_proj(y.transpose(-2, -3).flatten(-2))
        x = x + (normed if self.norm_first else features)
        inner = layer.post_attention_layernorm(x)
        x = x + layer.mlp.down_proj(F.silu(layer.mlp.gate_proj(inner)) * layer.mlp.up_proj(inner))
        return self.lm_head(self.norm(x)), self.norm(x) if self.fc_norm else x

    @torch.no_grad()
    def draft_logits(self, target, tokens, drafts, taps=TAPS):
        """For the draft that follows `tokens` and then the earlier `drafts`."""
        tapped = residuals(target, torch.tensor([tokens[:-1]]), taps)
        for norm, tap in zip(self.fc_norm, tapped.chunk(3, -1), strict=False):
            tap.copy_(norm(tap))
        features = self.fc(tapped)
        for count in range(len(drafts) + 1):
            next_ids = torch.tensor([tokens[1:] + drafts[:count]])
            logits, own = self(features, next_ids, target.get_input_embeddings())
            features = torch.cat((features, own[:, -1:]), 1)
        return logits[0, -1]

    def save(self, folder, speculators=False, taps=TAPS, **changes):
        folder.mkdir()
        width, vocab = self.fc.out_features, len(self.target_ids)
        layer = dict(
            model_type="llama", vocab_size=tiny.VOCAB, hidden_size=width, intermediate_size=INNER,
            num_hidden_layers=1, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS,
            head_dim=SIZE, rms_norm_eps=EPS,
        )  # fmt: skip
        named = {} if taps is None else dict(eagle_aux_hidden_state_layer_ids=taps)
        config = layer | dict(architectures=["LlamaForCausalLMEagle3"], eagle_config=named)
        tensors = dict(self.state_dict())
        if speculators:
            config = dict(speculators_model_type="eagle3", transformer_layer_config=layer) | named
            tensors = {name.replace("midlayer", "layers.0"): t for name, t in tensors.items()}
        if vocab < tiny.VOCAB:
            tensors["d2t"] = self.target_ids - torch.arange(vocab)
            tensors["t2d"] = torch.isin(torch.arange(tiny.VOCAB), self.target_ids)
        tiny.write_tensors(folder, tensors)
        config |= dict(draft_vocab_size=vocab) | changes
        (folder / "config.json").write_text(json.dumps(config))
        return dict(method="eagle3", model=str(folder))


@torch.no_grad()
def residuals(target, ids, taps=TAPS):
    entering = target(ids, output_hidden_states=True, use_cache=False).hidden_states
    return torch.cat([entering[tap] for tap in taps], -1)


def _turn(x):
    angles = torch.arange(x.shape[-2])[:, None] * THETA ** (-torch.arange(0, SIZE, 2) / SIZE)
    a, b = x.chunk(2, -1)
    return torch.cat((a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()), -1)


class MtpHead:
    """Adds a head to a tiny checkpoint. Its layer and last norm are a model of one layer."""

    def __init__(self, model, folder):
        family, count = model.oracle.config.model_type, model.oracle.config.num_hidden_layers
        qwen, width = family.startswith("qwen"), model.oracle.config.hidden_size
        own = dict(layer_types=["full_attention"]) if qwen else dict(first_k_dense_replace=0)
        own |= dict(mlp_layer_types=["sparse"]) if family == "glm4_moe_lite" else {}
        self.layer = tiny.plain(folder, family, seed=1, num_hidden_layers=1, **own).oracle.model
        generator = torch.Generator().manual_seed(2)
        self.projection = torch.randn(width, 2 * width, generator=generator) * width**-0.5
        self.gains = 1 + torch.randn(2, width, generator=generator) / 4
        if qwen:  # whose norms store their gain less one
            layer, gains = "mtp.layers.0", self.gains - 1
            names = "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
        else:
            layer, gains = f"model.layers.{count}", self.gains
            names = [f"{layer}.{n}" for n in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
        stored = tiny.read_tensors(folder)
        parts = self.projection, *map(torch.clone, gains), stored["model.norm.weight"]
        head = {f"{name}.weight": part for name, part in zip(names, parts, strict=True)}
        head |= {n.replace("model.layers.0", layer): t for n, t in stored.items() if "layers" in n}
        tiny.write_tensors(model.folder, tiny.read_tensors(model.folder) | head)

    @torch.no_grad()
    def draft_logits(self, target, tokens, drafts):
        hidden = target.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for count in range(len(drafts) + 1):
            embedded = target.get_input_embeddings()(torch.tensor([tokens[1:] + drafts[:count]]))
            pair = zip((embedded, hidden), self.gains, strict=True)
            joined = torch.cat([F.rms_norm(x, gain.shape, gain, EPS) for x, gain in pair], -1)
            own = self.layer(inputs_embeds=joined @ self.projection.T, use_cache=False)
            hidden = torch.cat((hidden, own.last_hidden_state[:, -1:]), 1)
        return target.lm_head(hidden[0, -1])
