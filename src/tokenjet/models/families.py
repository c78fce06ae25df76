"""What each family adds to the shared decoder, and what its checkpoints call its parts."""

from dataclasses import dataclass

from tokenjet.core.shape import Family


@dataclass(frozen=True, slots=True)
class Traits:
    qk_norm: bool = False
    sinks: bool = False
    router: str = "mlp.gate"
    router_bias: bool = False
    experts: str = "mlp.experts"
    expert_parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # Experts come stacked, as [expert, in, out] with gate and up alternating, and have biases.
    interleaved_experts: bool = False


FAMILIES: dict[Family, Traits] = {
    "llama": Traits(),
    "mistral": Traits(),
    "qwen2": Traits(),
    "qwen3": Traits(qk_norm=True),
    "qwen3_moe": Traits(qk_norm=True),
    "mixtral": Traits(
        router="block_sparse_moe.gate",
        experts="block_sparse_moe.experts",
        expert_parts=("w1", "w3", "w2"),
    ),
    "gpt_oss": Traits(sinks=True, router="mlp.router", router_bias=True, interleaved_experts=True),
}
