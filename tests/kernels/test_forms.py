"""Calls that must share their compiled kernels, since each further form slows a cold start."""

from unittest import mock

import torch

from tests.kernels.cases import CASES, sample_call
from tokenjet.kernels.attention import decode
from tokenjet.kernels.sampling import cutoff, gumbel


def forms(module, function, *args):
    """The kernels that it launches, each with the types of its arguments."""
    with mock.patch.object(module, "launch") as launch:
        function(*args)
    return [(c.args[0], [*map(type, c.args[2:])], c.kwargs) for c in launch.call_args_list]


def test_a_split_decode_is_one_kernel_with_a_shared_prefix_and_without():
    args = CASES["decode-256"]().args
    alone, _ = forms(decode, decode.decode_attention_triton, *args[:7], None, *args[8:])
    assert alone in forms(decode, decode.decode_attention_triton, *args)


def test_sampling_takes_the_same_kernels_with_deferred_rows_and_without():
    args = sample_call(100, torch.bfloat16, in_graph=True).args

    def launched(deferred):
        first = forms(
            cutoff, cutoff.find_cutoffs_triton, args[0], args[2], args[5], deferred, False
        )
        return first + forms(gumbel, gumbel.sample_tokens_triton, *args[:7], deferred, *args[8:])

    assert launched(args[7]) == launched(None)
