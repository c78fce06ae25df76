"""A misspelled winner would silently give way to the default."""

import json

import pytest

from tokenjet.kernels.gemm.linear import FP8_LINEAR, LINEAR
from tokenjet.kernels.packed.linear import PACKED_LINEAR
from tokenjet.ops.cache import SHIPPED_DIR


@pytest.mark.parametrize("op", [LINEAR, FP8_LINEAR, PACKED_LINEAR], ids=lambda op: op.name)
def test_each_shipped_winner_is_a_tactic(op):
    entries = json.loads((SHIPPED_DIR / "h100.json").read_text())["entries"]
    own = [winners for key, winners in entries.items() if key.startswith(f"{op.name}|")]
    names = {tactic.name for tactic in op.tactics}
    assert own and all(set(winners.values()) <= names for winners in own)
