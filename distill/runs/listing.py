"""`list`: the workspace's banks, runs and adaptations. It reads no weights, and tolerates a corrupt entry."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from loopclip.bank.store.manifest import HOLDOUT, is_bank_directory, read_manifest
from loopclip.distill.runs.layout import (
    ADAPTER_FILENAME,
    CHECKPOINT_FILENAME,
    CONFIG_FILENAME,
    FRONTIER_FILENAME,
    get_run_status,
    is_unfinished_target,
    read_tensor_metadata,
)
from loopclip.ledgers.schema import PRIMARY_METRICS
from loopclip.ledgers.writer import read_ledger_rows
from loopclip.runtime.errors import UserError
from loopclip.runtime.splits import TEXTS_SPLIT
from loopclip.runtime.sql import Row
from loopclip.runtime.workspace import PathLike, Workspace

EntryKind = Literal["bank", "run", "adaptation"]
COLUMNS = ("kind", "name", "status", "made_from", "step", "steps", "images", "dataset", "metric", "score", "bytes")
READ_ERRORS = (UserError, ValueError, KeyError, TypeError)


@dataclass
class WorkspaceEntry:
    kind: EntryKind
    directory: Path
    workspace: Workspace

    @property
    def name(self) -> str:
        return self.directory.name

    @cached_property
    def ledger_rows(self) -> list[Row]:
        return read_ledger_rows(self.workspace.ledgers_directory / f"{self.name}.jsonl")

    @cached_property
    def status(self) -> str:
        return get_run_status(self.directory, self.ledger_rows)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """A run's config.json or frontier.json, unvalidated, or the metadata of an adaptation's tensors."""
        if self.kind == "run":
            filename = FRONTIER_FILENAME if is_unfinished_target(self.directory) else CONFIG_FILENAME
            return json.loads((self.directory / filename).read_bytes())
        path = _find_adaptation_file(self.directory)
        return read_tensor_metadata(path) if path else {}


def list_workspace(*, home: PathLike | None = None) -> list[Row]:
    """Return a row for each bank, run and adaptation in `home`.

    A hard-linked file counts only in the `bytes` of the first row that has it.
    """
    describers = {"bank": _describe_bank, "run": _describe_run, "adaptation": _describe_adaptation}
    rows = []
    counted_inodes: set[tuple[int, int]] = set()
    for entry in list_entries(Workspace(home)):
        row: Row = dict.fromkeys(COLUMNS) | {"kind": entry.kind, "name": entry.name, "bytes": 0}
        try:
            row |= describers[entry.kind](entry)
        except READ_ERRORS:
            row["status"] = "unreadable"
        for stat in iterate_file_stats(entry.directory):
            inode = (stat.st_dev, stat.st_ino)
            if stat.st_nlink == 1 or inode not in counted_inodes:
                row["bytes"] += stat.st_size
            if stat.st_nlink > 1:
                counted_inodes.add(inode)
        rows.append(row)
    return rows


def list_entries(workspace: Workspace) -> list[WorkspaceEntry]:
    """List the banks of `workspace`, then its runs and adaptations, each sorted by name."""
    bank_directories = filter(is_bank_directory, sorted(workspace.banks_directory.glob("[!.]*")))
    entries = [WorkspaceEntry("bank", directory, workspace) for directory in bank_directories]
    for directory in sorted(workspace.runs_directory.glob("[!.]*")):
        if (directory / CONFIG_FILENAME).exists() or (directory / FRONTIER_FILENAME).exists():
            entries.append(WorkspaceEntry("run", directory, workspace))
        elif _find_adaptation_file(directory):
            entries.append(WorkspaceEntry("adaptation", directory, workspace))
    return entries


def iterate_file_stats(directory: Path) -> Iterator[os.stat_result]:
    """Yield the `lstat` of each file below `directory`."""
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):  # a running command has just replaced it
                yield os.lstat(f"{parent}/{name}")


def _find_adaptation_file(directory: Path) -> Path | None:
    """Return an adaptation's adapter file or, while it is unfinished, a checkpoint."""
    return next(chain(directory.glob(ADAPTER_FILENAME), directory.glob(f"*-{CHECKPOINT_FILENAME}")), None)


def _describe_bank(entry: WorkspaceEntry) -> Row:
    manifest = read_manifest(entry.directory)
    if not manifest.revisions:
        return {"status": "unfinished", "made_from": manifest.teacher.name}
    image_count = sum(manifest.revisions[-1].splits.values())
    return {"status": "finished", "made_from": manifest.teacher.name, "images": image_count}


def _describe_run(entry: WorkspaceEntry) -> Row:
    config = entry.metadata
    if is_unfinished_target(entry.directory):
        return {"status": entry.status, "made_from": config["bank"]}
    description = {
        "status": entry.status,
        "made_from": config["bank"],
        "step": max((row["step"] for row in entry.ledger_rows), default=None),
        "steps": config["settings"]["steps"],
        "images": config["train_images"],
    }
    eval_rows = [row for row in entry.ledger_rows if row["kind"] == "eval"]
    if not eval_rows or entry.status == "diverged":
        return description
    last_row = max(
        eval_rows, key=lambda row: (row["step"], row.get("query_source") != TEXTS_SPLIT, row["dataset"] != HOLDOUT)
    )
    prefix = "rotated_" if config["keeps_rotation"] else ""
    # Older ledgers name no primary metric.
    for name in [last_row["headline"]] if last_row.get("headline") else PRIMARY_METRICS:
        metric = prefix + name
        if last_row.get(metric) is not None:
            return description | {"dataset": last_row["dataset"], "metric": metric, "score": last_row[metric]}
    return description


def _describe_adaptation(entry: WorkspaceEntry) -> Row:
    description = {"status": entry.status, "made_from": entry.metadata.get("base")}
    first_row = next((row for row in entry.ledger_rows if row["kind"] == "adapt"), None)
    if first_row:
        description |= {"step": first_row["step"], "steps": first_row["step"], "score": first_row["score_after"]}
        description |= {"dataset": first_row["dataset"], "metric": first_row["metric"]}
    return description
