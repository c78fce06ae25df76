"""Lay the matrices of an adapter out in one row, so that one copy puts it into a slot."""

import math
import re
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import NamedTuple

import torch
from torch import Tensor

from tokenjet.checkpoint.files import StoredTensor, TensorFiles, list_tensors, plain_name
from tokenjet.core.errors import CheckpointError
from tokenjet.kernels.launch import cdiv
from tokenjet.kernels.lora import RANK_UNIT
from tokenjet.quant.stored import Projection, Share
from tokenjet.source import ModelSource
from tokenjet.source.adapter import MERGE_OR_RETRAIN, AdapterSource

Parts = tuple[Projection, ...]  # of one linear layer

_PREFIX = "base_model.model."
_MATRIX = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_ALIGNED = 64
# What models have, but do not run as a layer of its own.
_FIXED = {
    r"\.experts\b": "routed experts",
    r"\.(gate|router|router\.proj)$": "routers",
    r"\.shared_expert_gate$": "a shared expert's gate",
    r"\.kv_b_proj$": "latent attention's kv_b_proj",
    r"\.embed_tokens(_per_layer)?$": "the embeddings of a model with inputs for each layer",
}


class Pair(NamedTuple):
    """One module's matrices, in float32."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], times the adapter's scale


class AdapterLayout:
    """Where this rank's share of each matrix lies, in a row of `size` values."""

    def __init__(self, source: ModelSource, linears: Iterable[Parts], max_rank: int) -> None:
        self._source, self._max_rank, spec = source, max_rank, source.spec
        self._rank = cdiv(max_rank, RANK_UNIT) * RANK_UNIT
        # Looking a token up is a product with its one-hot vector. Gemma 4's small sizes derive
        # their layers' inputs from what is found, where an adapter comes too late.
        table = Projection(spec.embeddings_name, spec.hidden_size, spec.vocab_size)
        self.embeddings: Parts = () if spec.layer_input_size else (table,)
        self._starts: dict[Parts, tuple[int, int]] = {}
        self.size = 0
        for parts in dict.fromkeys(filter(None, (*linears, self.embeddings))):
            a, b = (cdiv(math.prod(shape), _ALIGNED) * _ALIGNED for shape in self._shapes(parts))
            self._starts[parts] = self.size, self.size + a
            self.size += a + b
        self._targets = {part.name: part for parts in self._starts for part in parts}

    def matrices(self, rows: Tensor, parts: Parts) -> tuple[Tensor, Tensor]:
        """Views of `rows [slots, size]`: a layer's A and B, as `kernels.lora` takes them."""
        a, b = (
            rows[:, start : start + math.prod(shape)].unflatten(1, shape)
            for start, shape in zip(self._starts[parts], self._shapes(parts), strict=True)
        )
        return a, b

    @staticmethod
    def modules(parts: Parts) -> Tensor:
        """The module that each of a layer's outputs comes from."""
        numbers = torch.tensor([_names(parts).index(part.name) for part in parts])
        return numbers.int().repeat_interleave(torch.tensor([part.shape[0] for part in parts]))

    def pack(self, adapter: AdapterSource, row: Tensor) -> bytes:
        """Fill `row`, which holds zeros. Returns a digest of the adapter, the same on each rank."""
        pairs, digest = dict(self._read(adapter)), sha256()
        if not pairs:
            raise CheckpointError(
                f"{adapter.weights} holds no LoRA matrices for the text model. Use another adapter."
            )
        for name, pair in sorted(pairs.items()):
            digest.update(f"{name} {len(pair.a)} ".encode())
            for matrix in pair:
                if not matrix.to(row.dtype).isfinite().all():
                    raise CheckpointError(
                        f"The matrices of {name} in {adapter.weights} are not finite in "
                        f"{row.dtype}. Use a checkpoint from before the training diverged."
                    )
                digest.update(matrix.numpy().data)
        for parts in self._starts:
            a, b = (matrix[0] for matrix in self.matrices(row[None], parts))
            for part, rows in zip(parts, b.split([part.shape[0] for part in parts]), strict=True):
                if (found := pairs.get(part.name)) is not None:
                    first = _names(parts).index(part.name) * self._rank
                    _fill(a[first:], found.a[:, _slice(part.inputs)])
                    _fill(rows, found.b[_slice(part.outputs)])
        return digest.digest()

    def _shapes(self, parts: Parts) -> tuple[tuple[int, int], tuple[int, int]]:
        outputs = sum(part.shape[0] for part in parts)
        return (len(_names(parts)) * self._rank, parts[0].shape[1]), (outputs, self._rank)

    def _read(self, adapter: AdapterSource) -> Iterator[tuple[str, Pair]]:
        by_module: dict[str, dict[str, StoredTensor]] = {}
        for stored in list_tensors(adapter.weights):
            name = stored.name.removeprefix(_PREFIX)
            if any(re.search(spare, name) for spare in self._source.spec.spares):
                continue  # for a part that no text passes through, such as a vision tower
            if match := _MATRIX.fullmatch(name):
                by_module.setdefault(match[1], {})[match[2] or match[3]] = stored
            elif not self._is_the_models(name, stored):
                raise CheckpointError(
                    f"{adapter.weights} holds {name}, which is neither a LoRA matrix nor the "
                    "model's own weight. Merge the adapter into its model, and serve that."
                )
        for module, matrices in by_module.items():
            name = _in_model(module)
            if name not in self._targets:
                raise CheckpointError(f"{adapter.weights} adapts {module}, {self._why_not(name)}")
            if (rank := adapter.rank(module)) > self._max_rank:
                raise CheckpointError(
                    f"{adapter.weights} gives {module} the rank {rank}, which is more than "
                    f"max_lora_rank={self._max_rank}. Set max_lora_rank={rank} or more."
                )
            target = self._targets[name]
            a = _matrix(adapter, module, matrices.get("A"), (rank, target.columns))
            b = _matrix(adapter, module, matrices.get("B"), (target.rows, rank))
            yield name, Pair(a, b * adapter.scale(module))

    def _why_not(self, name: str) -> str:
        for pattern, what in _FIXED.items():
            if re.search(pattern, name):
                return f"but LoRA on {what} is not supported. {MERGE_OR_RETRAIN}"
        kinds = ", ".join(sorted({target.rpartition(".")[2] for target in self._targets}))
        return f"which this model lacks. Use an adapter that was trained for it, on {kinds}."

    def _is_the_models(self, name: str, stored: StoredTensor) -> bool:
        """With an adapter for the embeddings or the head, peft saves both, as it loaded them."""
        spec, name = self._source.spec, _in_model(name.replace(".base_layer.", "."))
        table, head = f"{spec.embeddings_name}.weight", f"{spec.head_name}.weight"
        if name not in (table, head):
            return False
        files = TensorFiles(self._source.weight_files())
        own = files.find(next(n for n in (name, table, head) if n in files))
        return own.equals(stored, rounded=True)


def _in_model(name: str) -> str:
    """An adapter may have been trained on the bare decoder, or on a multimodal model."""
    return plain_name("model." * name.startswith(("layers.", "embed_tokens")) + name)


def _matrix(
    adapter: AdapterSource, module: str, stored: StoredTensor | None, shape: tuple[int, int]
) -> Tensor:
    if stored is None:
        raise CheckpointError(f"{adapter.weights} has only one matrix of {module}. Save it again.")
    if stored.shape != shape:
        raise CheckpointError(
            f"Tensor {stored.name} has shape {list(stored.shape)}, but the model and the adapter's "
            f"rank call for {list(shape)}. Use an adapter that was trained for this model."
        )
    if stored.type_name not in ("BF16", "F16", "F32", "F64"):
        raise CheckpointError(f"Tensor {stored.name} is {stored.type_name}. Save it as floats.")
    return stored.read().float()


def _names(parts: Parts) -> list[str]:
    return list(dict.fromkeys(part.name for part in parts))


def _slice(share: Share | None) -> slice:
    return slice(None) if share is None else slice(share.start, share.start + share.size)


def _fill(out: Tensor, values: Tensor) -> None:
    out[: values.shape[0], : values.shape[1]] = values
