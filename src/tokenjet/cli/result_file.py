"""Writes results as JSON Lines, to standard output or in place of a file."""

import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenjet.core.errors import SettingError


def check_writable(path: Path, source: Path | None) -> None:
    """Fails now, and not after an hour of generating."""
    if path.is_dir():
        raise SettingError(f"--output {path} is a folder. Name a file.")
    if source and source.is_file() and path.is_file() and path.samefile(source):
        raise SettingError(f"--output {path} is the input file. Name another.")
    folder = path.resolve().parent
    if not _is_stream(path) and not folder.is_dir():
        raise SettingError(f"--output {path} is in a folder that does not exist. Make {folder}.")
    writable = os.access(path, os.W_OK) or not path.exists()
    if not writable or not (_is_stream(path) or os.access(folder, os.W_OK)):
        raise SettingError(f"--output {path} cannot be written. Check its permissions.")


def write_results(records: Iterable[dict[str, Any]], path: Path | None) -> None:
    """An existing file stays whole until the new one is."""
    # A lone surrogate from the input goes back out as the JSON escape that it came as.
    lines = (
        json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        for record in records
    )
    if path is None:
        sys.stdout.buffer.writelines(lines)
        sys.stdout.buffer.flush()
    elif _is_stream(path):
        with path.open("wb") as stream:
            stream.writelines(lines)
    else:
        path = path.resolve()
        draft = path.with_name(f".tokenjet-{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("xb") as file:
                file.writelines(lines)
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """A pipe or a device, which must be written to and not replaced."""
    return path.exists() and not path.is_file()
