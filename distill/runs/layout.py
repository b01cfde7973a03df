"""The file names in a run directory, and the queries about a run that need no torch."""

import json
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from loopclip.runtime.errors import CorruptDataError
from loopclip.runtime.sql import Row
from loopclip.runtime.workspace import is_write_locked

CONFIG_FILENAME = "config.json"
CHECKPOINT_FILENAME = "checkpoint.safetensors"  # during training: weights, optimizer state and step
WEIGHTS_FILENAME = "student.safetensors"
ROWS_FILENAME = "rows.safetensors"  # the bank rows that --where selected
TEXTS_FILENAME = "texts.safetensors"  # the indices of the training texts, which depend on --queries
QUERIES_FILENAME = "queries.txt"  # a copy of --queries, on which a resumed run and a run with --init are evaluated too
FRONTIER_FILENAME = "frontier.json"  # the stages of a run with --min-retention or --max-latency-ms
ROTATION_FILENAME = "rotation.safetensors"
PROVENANCE_DIRNAME = "origin"  # the teacher's files and the fingerprints of the training data
ADAPTER_FILENAME = "adapter.safetensors"  # the only file of a finished adaptation
BANK_TEACHER_SPEC = "teacher"  # names the bank's teacher as a model, and so as an adaptation's base
RETRAIN_ADVICE = "Restore it from a copy, or train it again under another --name."
TENSOR_FILE_ERRORS = (FileNotFoundError, SafetensorError, ValueError, KeyError, TypeError)

RunStatus = Literal["finished", "diverged", "running", "stopped"]


def get_run_status(run_directory: Path, ledger_rows: list[Row]) -> RunStatus:
    """Return the status of the run or adaptation in `run_directory`, whose ledger holds `ledger_rows`."""
    if (run_directory / WEIGHTS_FILENAME).exists() or (run_directory / ADAPTER_FILENAME).exists():
        return "finished"
    for row in ledger_rows:
        if row["kind"] == "end":
            return row["status"]
    return "running" if is_write_locked(run_directory) else "stopped"


def is_unfinished_target(run_directory: Path) -> bool:
    """Return whether `run_directory` holds a run with a target, which has no config until it selects a stage."""
    return (run_directory / FRONTIER_FILENAME).exists() and not (run_directory / CONFIG_FILENAME).exists()


def read_tensor_metadata(path: Path) -> dict[str, Any]:
    """Read the metadata of the safetensors file at `path`. It includes `crc32`, which is not verified here."""
    try:
        with safe_open(path, "numpy") as file:
            return json.loads(file.metadata()["loopclip"])
    except TENSOR_FILE_ERRORS as error:
        raise make_corrupt_file_error(path, error) from error


def make_corrupt_file_error(path: Path, reason: object) -> CorruptDataError:
    return CorruptDataError(f"{path} is missing or corrupt ({reason}). {RETRAIN_ADVICE}")
