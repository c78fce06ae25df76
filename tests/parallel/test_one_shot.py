import pytest

from tests.parallel.processes import Python

pytest.importorskip("triton")


def test_ranks_get_the_float32_sum_in_rank_order_and_a_lone_rank_gives_up(tmp_path):
    env = {"TRITON_INTERPRET": "1", "TOKENJET_CACHE_DIR": str(tmp_path)}
    with Python("-m", "tests.parallel.interpreted", "sums", tmp_path, **env) as script:
        script.finish()


def test_it_compiles_to_wide_loads_and_system_wide_flags():
    with Python("-m", "tests.parallel.interpreted", "compiles", TRITON_INTERPRET="0") as script:
        script.finish()
