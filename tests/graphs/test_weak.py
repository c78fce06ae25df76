"""Weak tensors share everything with the original but ownership."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tokenjet import graphs

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[1:, 2::2],
    "expanded": lambda x: x[2].expand(3, 6),
    "scalar": lambda x: x[1, 1],
    "empty_slice": lambda x: x[2:2],
    "empty": lambda x: x.new_empty(0, 3),
}


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int64])
@pytest.mark.parametrize("view", VIEWS)
def test_keeps_memory_and_layout(where, dtype, view):
    base = torch.zeros(4, 6, device=where).to(dtype)
    tensor = VIEWS[view](base)
    weak = graphs.weak_ref(tensor)
    base.copy_(torch.arange(24.0).view(4, 6).to(dtype))
    assert (weak.dtype, weak.device, weak.shape) == (dtype, tensor.device, tensor.shape)
    assert (weak.stride(), weak.storage_offset()) == (tensor.stride(), tensor.storage_offset())
    assert weak.data_ptr() == tensor.data_ptr()
    assert torch.equal(weak.float(), tensor.float())


@pytest.mark.parametrize("where", DEVICES)
def test_does_not_keep_the_memory(where):
    tensor = torch.ones(1024, device=where)
    storage = StorageWeakRef(tensor.untyped_storage())
    weak = graphs.weak_ref(tensor)
    del tensor
    assert storage.expired() and weak.shape == (1024,)


def test_keeps_lazy_conjugation_and_negation():
    conjugate = torch.tensor([1 + 2j]).conj()
    assert graphs.weak_ref(conjugate).item() == 1 - 2j
    assert graphs.weak_ref(conjugate.imag).item() == -2


def test_refuses_what_has_no_plain_memory():
    assert not graphs.weak_ref(torch.nn.Parameter(torch.ones(1))).requires_grad
    for tensor in (torch.eye(2).to_sparse(), torch.ones(1, device="meta")):
        with pytest.raises(ValueError, match="dense tensor"):
            graphs.weak_ref(tensor)
    with pytest.raises(TypeError, match="got list"):
        graphs.weak_ref([torch.ones(1)])
