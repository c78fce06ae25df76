import pytest

from tests.server.harness import Server
from tests.server.toy import write_model


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def server(toy_model):
    """Shared by the tests that need no flags, so none of them may harm it."""
    with Server(toy_model, "--served-model-name=toy", "--served-model-name=org/alias") as server:
        yield server
        assert "Traceback" not in server.log and "A request failed" not in server.log
