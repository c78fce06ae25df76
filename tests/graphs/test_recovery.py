"""A capture that CUDA invalidates leaves everything usable.

The scenario runs in a process of its own, because a faulty recovery would break later tests.
"""

import subprocess
import sys

import pytest
import torch
from torch import Tensor

from tokenjet import graphs, ops


@pytest.mark.gpu
def test_everything_works_after_an_invalidated_capture(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENJET_CACHE_DIR", str(tmp_path))
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def scenario():
    @ops.custom_op("test_recovery::syncs")
    def syncs(x: Tensor) -> Tensor:
        return x * x.sum().item()

    x = torch.ones(8, 8, device="cuda")
    expected = x @ x
    stream, pool = torch.cuda.current_stream(), graphs.GraphPool()
    earlier = pool.capture(lambda: x @ x)

    for _ in range(2):
        with pytest.raises(graphs.CaptureError, match=r"test_recovery::syncs.*sum\(\).item\(\)"):
            pool.capture(lambda: syncs(x + torch.rand_like(x)))
        assert torch.cuda.current_stream() == stream
        assert not torch.cuda.is_current_stream_capturing()
        assert torch.rand(4, device="cuda").max() < 1
        assert torch.ones(4).pin_memory().cuda(non_blocking=True).sum() == 4
        later = pool.capture(lambda: x @ x + 1)
        pool.trim()
        for graph, result in ((earlier, expected), (later, expected + 1)):
            graph.replay()
            assert torch.equal(graph.output, result)
    pool.close()

    # The allocator frees nothing while it believes that a capture is under way.
    before = torch.cuda.memory_reserved()
    torch.empty(1 << 28, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before

    with pytest.raises(graphs.CaptureError, match="nonzero"):
        graphs.PiecewiseGraph(lambda x: x + len(x.nonzero()), [8])(x)

    tactics = [ops.Tactic("plain", torch.neg), ops.Tactic("syncs", lambda x: -x * x.max().item())]
    negate = ops.Tunable(
        "neg", reference=torch.neg, tactics=tactics, dynamic={0: 0}, buckets=[4, 8]
    )
    for result in negate.tune(x):
        assert (list(result.times_us), list(result.failures)) == (["plain"], ["syncs"])


if __name__ == "__main__":
    scenario()
