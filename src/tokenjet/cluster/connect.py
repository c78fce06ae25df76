"""Starts a private Ray or joins a cluster, and sees that the engines fit on it."""

import logging
import os
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from tokenjet.cluster.settings import ClusterSettings
from tokenjet.core.errors import SettingError
from tokenjet.core.host import count_cores
from tokenjet.core.settings import EngineSettings

_EXTRA_MODULES = ("ray", "starlette", "pyarrow", "pandas")
_CONNECT_SECONDS = 5
_RELEASE_SECONDS, _POLL_SECONDS = 5, 0.1
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"  # and no settings

# A user's own values come before these.
_DEFAULTS = {
    # Each thread that a request crosses adds to the time to its first token.
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    # The engines' lines reach this process's log as they were written, which may be as JSON.
    "RAY_DEDUP_LOGS": "0",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
}
_JOINING = {
    "RAY_py_gcs_connect_timeout_s": str(_CONNECT_SECONDS),
    "RAY_NUM_REDIS_GET_RETRIES": "1",
}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to loopback
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@contextmanager
def connect(cluster: ClusterSettings) -> Iterator[None]:
    """Call it on the main thread, before Ray is imported. What it starts ends with this process."""
    if not all(map(find_spec, _EXTRA_MODULES)):
        raise SettingError(
            "--data-parallel-size and --ray-address need Ray. Run: pip install 'tokenjet[ray]'"
        )
    with ExitStack() as stack:
        if cluster.ray_address is None:
            _start(stack, cluster.data_parallel_size)
        else:
            _join(stack, cluster.ray_address)
        yield


def _start(stack: ExitStack, num_engines: int) -> None:
    threads = {"OMP_NUM_THREADS": str(max(1, count_cores() // num_engines))}
    token = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    os.environ.update(_DEFAULTS | threads | dict(os.environ) | _PRIVATE | token)
    import ray
    from ray._private.node import Node

    folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    stack.callback(ray.shutdown, wait_for_processes=True)
    # Even without its pages, the dashboard's process asks the clouds' metadata addresses where it
    # is, and no option keeps it from starting. Ray's search for TPUs would ask them too.
    with patch.object(Node, "start_api_server"):
        ray.init(
            "local",
            include_dashboard=False,
            resources={"TPU": 0},
            logging_level=logging.ERROR,
            _temp_dir=folder,
        )


def _join(stack: ExitStack, address: str) -> None:
    os.environ.update(_DEFAULTS | _JOINING | dict(os.environ))
    try:
        if address != "auto":
            greet(address)
        import ray

        stack.callback(ray.shutdown)
        ray.init(address, logging_level=logging.ERROR)
    except SettingError:
        raise
    except Exception as error:  # Ray has no one class for these
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise SettingError(
            f"Cannot join the Ray cluster at {address}: {cause}. Run this command on one of its "
            "machines, with its version of Ray and its token."
        ) from None


def greet(address: str) -> None:
    """Raises an `OSError` unless gRPC may be there. Ray takes three times as long to give up."""
    with (
        socket.create_connection(_host_and_port(address), _CONNECT_SECONDS) as connection,
        suppress(ConnectionError),  # a Ray with TLS hangs up
    ):
        connection.sendall(_HTTP2_GREETING)
        if connection.recv(5) == b"HTTP/":
            raise OSError("that is a web server, such as Ray's dashboard, and not the head's port")


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise SettingError(
        f"--ray-address must be auto, or the head's HOST:PORT as in 10.0.0.1:6379, not {address!r}."
    )


def place(settings: EngineSettings, num_engines: int) -> EngineSettings:
    """With the device resolved. Refuses what Ray would keep waiting for without end."""
    import ray

    gpus = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
    if settings.device == "auto":
        settings = replace(settings, device="cuda" if any(gpus) else "cpu")
    if each := actor_options(settings)["num_gpus"]:
        fits = num_engines <= sum(count // each for count in gpus)
        free = _free_gpus(wanted=num_engines * each if fits else 0)
        if not fits or free < num_engines * each:
            raise SettingError(
                f"--data-parallel-size {num_engines} needs {num_engines * each} GPUs, each "
                f"engine's {each} on one machine. Ray's machines have {gpus}, of which {free} are "
                "free. Lower --data-parallel-size or --tensor-parallel-size, or add GPUs."
            )
    return settings


def _free_gpus(wanted: int) -> int:
    """Those of a command that has just ended take a moment to come back."""
    import ray

    deadline = time.monotonic() + _RELEASE_SECONDS
    while True:
        free = int(ray.available_resources().get("GPU", 0))
        if free >= wanted or time.monotonic() > deadline:
            return free
        time.sleep(_POLL_SECONDS)


def actor_options(settings: EngineSettings) -> dict[str, Any]:
    """What one engine asks of Ray."""
    if ":" in settings.device:
        raise SettingError(
            f"Ray gives each engine its GPUs, so --device cannot be {settings.device}. Leave it "
            "out, and choose among a machine's GPUs with CUDA_VISIBLE_DEVICES."
        )
    gpus = 0 if settings.device == "cpu" else settings.tensor_parallel_size
    return {"num_cpus": 0, "num_gpus": gpus}
