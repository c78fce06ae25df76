"""Custom PyTorch operators with almost no call overhead, and an autotuner for their kernels."""

from tokenjet.ops.contest import TuningResult as TuningResult
from tokenjet.ops.custom import CustomOp as CustomOp
from tokenjet.ops.custom import custom_op
from tokenjet.ops.custom import registered_ops as registered_ops
from tokenjet.ops.tactic import Tactic
from tokenjet.ops.tunable import Tunable, recording, tuning

__all__ = ["Tactic", "Tunable", "custom_op", "recording", "tuning"]
