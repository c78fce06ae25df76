"""A ring of shared memory on Hopper, which one warp group fills while others multiply from it."""

from __future__ import annotations

from tokenjet.kernels.attention.softmax import widen_fp8
from tokenjet.kernels.launch import gl, gluon_jit, hopper, tl


@gluon_jit()
def new_barriers(STAGES: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], hopper.mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        hopper.mbarrier.init(barriers.index(stage), COUNT)
    return barriers


@gluon_jit()
def new_ring(
    dtype: tl.constexpr, STAGES: tl.constexpr, HEIGHT: tl.constexpr, BD: tl.constexpr,
    READERS: tl.constexpr,
) -> tl.tensor:
    """Slots, with a barrier each for being full and for being free again."""
    slots = gl.allocate_shared_memory(dtype, [STAGES, HEIGHT, BD], gl.NVMMASharedLayout(128, 16))
    return slots, new_barriers(STAGES, 128), new_barriers(STAGES, READERS)


@gluon_jit()
def wait(barriers: tl.tensor, step: tl.tensor) -> None:
    """Wait for the use of a ring's slot that has this number. Negative ones are over already."""
    STAGES: tl.constexpr = barriers.shape[0]
    step += 2 * STAGES
    hopper.mbarrier.wait(barriers.index(step % STAGES), step // STAGES % 2)


@gluon_jit()
def fill(ring: tl.tensor, step: tl.tensor, source: tl.tensor, inside: tl.tensor) -> None:
    """Fill a slot once it is free: from pointers, with zeros outside, or with loaded values."""
    slots, full, free = ring
    STAGES: tl.constexpr = slots.shape[0]
    wait(free, step - STAGES)
    slot = slots.index(step % STAGES)
    if inside is None:
        if source.dtype == gl.int32:
            source = widen_fp8(source)
        PACKED: tl.constexpr = gl.NVMMASharedLayout(128, source.dtype.primitive_bitwidth, 2)
        slot._reinterpret(source.dtype, source.shape, PACKED).store(source)
        hopper.fence_async_shared()  # wgmma reads through another proxy than the stores wrote by
        gl.thread_barrier()
        hopper.mbarrier.arrive(full.index(step % STAGES), count=128)
    else:
        # As in FlashAttention-3, the barrier alone orders these copies before wgmma's reads.
        hopper.async_copy.async_copy_global_to_shared(slot, source, inside)
        hopper.async_copy.mbarrier_arrive(full.index(step % STAGES), increment_count=False)


@gluon_jit()
def release(ring: tl.tensor, step: tl.tensor) -> None:
    gl.thread_barrier()  # one thread arrives for all four warps
    hopper.mbarrier.arrive(ring[2].index(step % ring[0].shape[0]))
