"""Start Python in a process of its own, so that a hang or a crash spoils only one test."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Python:
    """Everything that it starts shares its session, so `survivors` finds what it left behind."""

    def __init__(self, *args, **env):
        path = os.pathsep.join([str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH", "")])
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        self._started = time.monotonic()
        self.process = subprocess.Popen(
            [sys.executable, "-u", *map(str, args)],
            env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | env,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def finish(self, timeout_s=240, status=0):
        """Its output, once it has ended with `status` within `timeout_s` of its start."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(max(self._started + timeout_s - time.monotonic(), 0.1))
        found, output = self.process.poll(), self.output
        print(output)
        if found != status:
            self.kill()
        assert found == status, f"{'timed out' if found is None else found}:\n{output[-6000:]}"
        return output

    def wait_for(self, text, timeout_s=240):
        wait_until(lambda: text in self.output or self.process.poll() is not None, timeout_s)
        assert text in self.output, self.output

    def survivors(self):
        return [pid for pid, fields in running().items() if int(fields[3]) == self.process.pid]

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._log.close()


def running():
    """By process id: its state, parent, group and session."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()[:4]
            if fields and fields[0] != "Z":
                found[int(path.parent.name)] = fields
    return found


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def children(parent):
    return {pid for pid, fields in running().items() if int(fields[1]) == parent}
