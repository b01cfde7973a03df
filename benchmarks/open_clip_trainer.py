"""Runs open_clip's distillation trainer, with loopclip's precision and number of loader workers."""

import csv
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import Measurement, run_python
from loopclip.runtime.device import create_device_context
from loopclip.runtime.parallel import get_default_worker_count

COMPILE_FLAGS = ("--torchcompile", "--torchcompile-strategy", "blocks")


def write_caption_table(path: Path, rows: Sequence[tuple[object, str]]) -> Path:
    """Write `rows` of an image path and a caption to `path`, in open_clip's TSV format."""
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([("filepath", "title"), *rows])
    return path


def train_with_open_clip(student: str, teacher: str, table_path: Path, *flags: object) -> Measurement:
    """Distill `teacher` into `student`. Logs and checkpoints go to the directory `logs` beside `table_path`."""
    device_context = create_device_context()
    device = device_context.device.type
    precision = "amp_bf16" if device_context.precision == "bf16" else "fp32"
    return run_python(
        *("-m", "open_clip_train.main", "--model", student, "--train-data", table_path, "--dataset-type", "csv"),
        *("--distill-model", teacher, "--distill-pretrained", "own", "--device", device, "--precision", precision),
        *("--opt-kwargs", "fused=True", "--workers", get_default_worker_count(device)),
        *("--logs", table_path.parent / "logs", *flags),
    )
