"""What one card can show. The scenarios start together, each in a process of its own."""

from contextlib import ExitStack

import pytest

from tests.parallel.processes import Python

pytestmark = pytest.mark.gpu

SCENARIOS = {
    "window": ("tests.parallel.on_gpu", "window"),
    "one_shot_streams": ("tests.parallel.on_gpu", "one_shot_streams"),
    "one_shot_processes": ("tests.parallel.on_gpu", "one_shot_processes"),
    "tactics": ("tests.parallel.on_gpu", "tactics"),
}


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    selected = [item for item in request.session.items if item.module is request.module]
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(
                Python(
                    *("-m", *SCENARIOS[name]),
                    NCCL_DEBUG="WARN",
                    TOKENJET_CACHE_DIR=str(tmp_path_factory.mktemp("tactics")),
                )
            )
            for name in (item.callspec.params["name"] for item in selected)
        }


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_one_card(started, name):
    assert "passed" in started[name].finish(timeout_s=58)
