"""How `tokenjet serve` reads the launch lines that were written for vLLM."""

import shlex

import pytest
import typer

from tokenjet.cli.serve import ServeCommand, serve
from tokenjet.core.errors import SettingError
from tokenjet.core.settings import EngineSettings


@pytest.fixture
def launch(monkeypatch):
    """Gives the engine's settings and the server's."""
    app, runs = typer.Typer(add_completion=False), []
    app.command(cls=ServeCommand)(serve)
    monkeypatch.setattr("tokenjet.server.run", lambda *settings: runs.append(settings))

    def launch(line):
        app(shlex.split(line), standalone_mode=False)
        return runs.pop()

    return launch


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("org/m_1 --max_model_len 99 --enforce_eager", dict(max_model_len=99, enforce_eager=True)),
        ("--model org/m_1 -tp=1 -q fp8", dict(quantization="fp8")),
        ("--revision=a_b --model=org/m_1", dict(revision="a_b")),
        ("org/m_1 --max-model-len 32k", dict(max_model_len=32000)),
        ("org/m_1 --kv-cache-memory-bytes=1.5G", dict(kv_cache_memory_bytes=3 << 29)),
        ("org/m_1 --max-model-len -1 --seed -2", dict(seed=-2)),
        ("--disable-log-requests org/m_1 --swap-space 16 --no-async-scheduling -pp 1", {}),
        ("--no-enable-prefix-caching -- org/m_1", dict(enable_prefix_caching=False)),
    ],
)
def test_vllms_spellings_reach_the_settings(launch, line, settings):
    assert launch(line)[0] == EngineSettings("org/m_1", **settings)


@pytest.mark.parametrize(
    "line",
    [
        "m --served-model-name a b --api_key --k_1",
        "--served-model-name a b --model m --api-key=--k_1",
        "--served-model-name a --served-model-name=b m --api-key=--k_1",
    ],
)
def test_one_flag_takes_several_names_and_values_stay_as_they_are(launch, line):
    engine, server = launch(line)
    assert (engine.model, server.served_model_name, server.api_key) == ("m", ("a", "b"), "--k_1")


def test_a_flag_that_cannot_be_honoured_is_refused(launch):
    with pytest.raises(SettingError, match="pipeline_parallel_size='2' is not supported"):
        launch("m --pipeline-parallel-size 2")
    with pytest.raises(Exception, match=r"No such option.*--enable-lora"):
        launch("m --enable-lora")
    with pytest.raises(Exception, match="unexpected extra argument"):
        launch("m --served-model-name a --api-key one two")
