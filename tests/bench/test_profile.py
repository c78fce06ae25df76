from tokenjet.bench.model import print_profile
from tokenjet.bench.profile import StepProfile, group_stages
from tokenjet.kernels.moe import fused
from tokenjet.kernels.sampling import adjust, cutoff, gumbel, nucleus

STEP = [
    ("_prepare", 2.0),
    ("_tiled", 10.0),
    ("_decode", 8.0),
    ("_merge", 1.0),
    ("nvjet_sm90", 20.0),
    ("_tiled", 10.0),
    ("_add_splits", 2.0),
    ("_one_row", 40.0),
]
GEMMS = [("qkv", 9.0), ("out", 15.0), ("out", 4.0), ("lm_head", 38.0)]


def test_each_kernel_is_printed_beside_its_own_floor(capsys):
    stages = group_stages(STEP * 2, 2, GEMMS, {"attention": 6.0, "experts": 0.0})
    floors = {stage.name: stage.floor_us for stage in stages}
    assert floors == {"inputs": 0, "qkv": 9, "attention": 6, "out": 19, "lm_head": 38}
    print_profile("decode", StepProfile(100, 0.07, stages, 95))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.strip().splitlines()]
    assert lines[0] == "decode: 100 µs a step, GPU idle 7.0%; 95 µs unprofiled"
    assert lines[2:] == [
        "lm_head _one_row 40 38 95%",
        "out nvjet_sm90 20 15 75%",
        "out _tiled 10 4 40%",
        "out _add_splits 2",
        "qkv _tiled 10 9 90%",
        "attention _decode 8 6 75%",
        "attention _merge 1",
        "inputs _prepare 2",
    ]


def test_a_fused_moe_is_a_router_and_experts():
    kernels = fused._logits_gemv, fused._route_and_norm
    step = [(kernel.fn.__name__, 1.0) for kernel in kernels] + [("_one_row", 40.0)]
    stages = group_stages(step, 1, [("router", 0.1), ("lm_head", 38.0)], {"experts": 0.5})
    times = {stage.name: stage.time_us for stage in stages}
    assert times == {"router": 1, "experts": 1, "lm_head": 40}


def test_sampling_kernels_are_not_charged_to_the_head():
    kernels = adjust._adjust, cutoff._find_cutoffs, gumbel._sample_blocks, gumbel._pick_block
    kernels += (nucleus.weigh_blocks,)
    step = [("_one_row", 40.0)] + [(kernel.fn.__name__, 1.0) for kernel in kernels]
    stages = group_stages(step, 1, [("lm_head", 38.0)], {})
    assert {stage.name: stage.time_us for stage in stages} == {"lm_head": 40, "sampling": 5}
