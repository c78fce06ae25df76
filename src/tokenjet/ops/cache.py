"""Keeps the winning tactics: those shipped with the package, under those tuned by the user."""

import functools
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

FORMAT = "tokenjet-tactics"
VERSION = 1
SHIPPED_DIR = Path(__file__).parent / "tuned"

Entries = dict[str, dict[int, str]]  # key -> bucket -> tactic


class TacticCache:
    """The shipped results and one user's file, with the results that are not saved yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: Entries = {}
        self._unsaved: Entries = {}
        for file in (*sorted(SHIPPED_DIR.glob("*.json")), path):
            try:
                _merge(self.entries, _read(file))
            except (OSError, ValueError) as error:
                warnings.warn(
                    f"Ignoring the tuning cache {file}: {error}. Tune again to replace it.",
                    stacklevel=2,
                )

    def winners(self, key: str) -> dict[int, str]:
        """Returns the winning tactic for each tuned bucket of `key`."""
        return self.entries.get(key, {})

    def put(self, key: str, bucket: int, tactic: str) -> None:
        for entries in (self.entries, self._unsaved):
            _merge(entries, {key: {bucket: tactic}})

    def save(self) -> None:
        """Adds the new results to whatever the file holds now, which another process may write."""
        if not self._unsaved:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with _locked(self.path.with_suffix(".lock")):
                try:
                    entries = _read(self.path)
                except ValueError:
                    self.path.replace(self.path.with_suffix(".bak"))
                    entries = {}
                _merge(entries, self._unsaved)
                _write(self.path, entries)
            self._unsaved = {}
        except OSError as error:
            warnings.warn(
                f"Tuning results were not saved to {self.path}: {error}. "
                "Set TOKENJET_CACHE_DIR to a writable folder.",
                stacklevel=2,
            )


def cache_path() -> Path:
    """Returns the file that holds the user's results."""
    folder = os.environ.get("TOKENJET_CACHE_DIR") or os.path.join(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tokenjet"
    )
    return Path(os.path.expanduser(folder), "tactics.json")


_load = functools.cache(TacticCache)


def current_cache() -> TacticCache:
    """Returns the cache that the environment names, which is read once for each process."""
    return _load(cache_path())


def _merge(into: Entries, entries: Entries) -> None:
    for key, winners in entries.items():
        into.setdefault(key, {}).update(winners)


def _read(path: Path) -> Entries:
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError("tokenjet did not write it")
    if document.get("version") != VERSION:
        raise ValueError(f"its version is {document.get('version')!r}, not {VERSION}")
    entries = document.get("entries")
    if not isinstance(entries, dict) or not all(map(_is_entry, entries.values())):
        raise ValueError("its entries are damaged")
    return {key: {int(b): name for b, name in entry.items()} for key, entry in entries.items()}


def _is_entry(entry: object) -> bool:
    return isinstance(entry, dict) and all(
        bucket.isdecimal() and int(bucket) > 0 and isinstance(name, str)
        for bucket, name in entry.items()
    )


def _write(path: Path, entries: Entries) -> None:
    # One line for each key keeps the diffs of shipped results readable.
    lines = ",\n".join(
        f"{json.dumps(key)}:{json.dumps(winners, sort_keys=True, separators=(',', ':'))}"
        for key, winners in sorted(entries.items())
    )
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("w") as file:
            file.write(f'{{"format":"{FORMAT}","version":{VERSION},"entries":{{\n{lines}\n}}}}\n')
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    # The system drops the lock when the file closes, even if the process is killed.
    with path.open("a") as file:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield
