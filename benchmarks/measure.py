"""Runs a command in a subprocess, and measures its wall time and peak private memory."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Measurement(NamedTuple):
    seconds: float
    peak_gb: float | None = None  # the main process's anonymous memory, which excludes mapped files. Linux only.
    output: str = ""


def run_python(*arguments: object) -> Measurement:
    """Run the interpreter with `arguments`. Exits with the end of its output if it fails."""
    command = [sys.executable, *map(str, arguments)]
    python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": python_path}
    peak_kib = 0
    start_time = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log_file:
        with subprocess.Popen(command, stdout=log_file, stderr=log_file, env=environment) as process:
            while process.poll() is None:
                with suppress(OSError):
                    matches = re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                    peak_kib = max([peak_kib, *map(int, matches)])
                time.sleep(0.005 if time.perf_counter() - start_time < 3 else 0.1)
        seconds = time.perf_counter() - start_time
        log_file.seek(0)
        output = log_file.read()
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{output[-3000:]}")
    return Measurement(seconds, peak_kib * 1024 / 1e9 or None, output)


def run_loopclip(*arguments: object) -> Measurement:
    """Run the `loopclip` command of this checkout with `arguments`."""
    return run_python(ROOT / "cli.py", *arguments)
