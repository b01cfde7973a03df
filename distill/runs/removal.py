"""`remove`: delete a bank, a run or an adaptation, after checking what depends on it. Ledgers are kept."""

import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from loopclip.bank.teachers.loading import TEACHER_DIRECTORY
from loopclip.bank.write.commit import JobShard, lock_job_shard
from loopclip.distill.runs.layout import BANK_TEACHER_SPEC, CHECKPOINT_FILENAME, PROVENANCE_DIRNAME
from loopclip.distill.runs.listing import READ_ERRORS, WorkspaceEntry, iterate_file_stats, list_entries
from loopclip.distill.runs.provenance_record import get_shared_teacher_root, has_bank_revision, read_provenance_record
from loopclip.runtime.console import log_info
from loopclip.runtime.errors import CorruptDataError, UserError
from loopclip.runtime.read_locks import exclude_readers
from loopclip.runtime.sql import Row
from loopclip.runtime.workspace import PathLike, Workspace, acquire_write_lock

TRASH_DIRNAME = ".removed"


class Dependent(NamedTuple):
    entry: WorkspaceEntry
    effect: str  # of the removal on `entry`
    is_affected: bool = True  # False if `entry` loses nothing


def remove(
    name: PathLike, *, kind: Literal["bank", "run"] | None = None, force: bool = False, home: PathLike | None = None
) -> Row:
    """Delete the bank, run or adaptation `name`, and return a row with `bytes_freed`.

    `kind` chooses between a bank and a run of the same name. `force` is required if another entry would be affected.
    """
    target = _find_entry(name, kind, home)
    with ExitStack() as locks:
        locks.enter_context(acquire_write_lock(target.directory, advice="Wait for it, or stop it."))
        other_entries = [entry for entry in list_entries(target.workspace) if entry.directory != target.directory]
        dependents = list(_iterate_dependents(target, other_entries))
        affected_entries = [dependent.entry for dependent in dependents if dependent.is_affected]
        for entry in affected_entries:
            if entry.status == "running":
                raise UserError(f"The run {entry.name} is using {target.name} now. Wait for it, or stop it.")
        locks.enter_context(exclude_readers(target.directory))
        effects = "".join(f"\n  {dependent.entry.name}: {dependent.effect}" for dependent in dependents)
        if affected_entries and not force:
            raise UserError(f"Other work depends on {target.name}. Without it:{effects}\nTo accept that, add --force.")
        if dependents:
            log_info(f"Without {target.name}:{effects}")
        if target.kind == "bank":
            locks.enter_context(lock_job_shard(target.directory, "removal", JobShard()))
            for dependent in dependents:
                _ensure_provenance(dependent.entry, target)
        freed_bytes = _delete_directory(target.directory)
    if target.kind != "bank" and target.ledger_rows:
        log_info(f"The ledger of {target.name} stays, with its scores and its name.")
    freed_bytes += _delete_unused_teachers(target.workspace)
    return {"kind": target.kind, "name": target.name, "bytes_freed": freed_bytes}


def _find_entry(name: PathLike, kind: str | None, home: PathLike | None) -> WorkspaceEntry:
    """Find `name` among a workspace's entries, so that no other directory is ever deleted."""
    if kind not in (None, "bank", "run"):
        raise UserError(f"--kind is {kind!r}. Use bank or run.")
    path = Path(name).absolute()
    is_path = len(Path(name).parts) > 1
    workspace = Workspace(path.parent.parent if is_path and path.parent.name in ("banks", "runs") else home)
    matches = [
        entry
        for entry in list_entries(workspace)
        if (entry.directory == path if is_path else entry.name == str(name))
        and kind in (None, "bank" if entry.kind == "bank" else "run")
    ]
    if not matches:
        raise UserError(
            f"There is no {kind or 'bank or run'} {str(name)!r} in {workspace.directory}. See `loopclip list`."
        )
    if len(matches) > 1:
        raise UserError(f"Both a bank and a run are named {name}. Add --kind bank or --kind run.")
    return matches[0]


def _iterate_dependents(target: WorkspaceEntry, entries: list[WorkspaceEntry]) -> Iterator[Dependent]:
    """Yield those of `entries` that depend on `target`, directly or through a chain of adaptations."""
    for entry in entries:
        try:
            dependent = _find_dependency(entry, target)
        except READ_ERRORS:
            dependent = Dependent(entry, "cannot be read, so whether it needs this is unknown")
        if dependent:
            yield dependent
            if entry.kind == "adaptation":
                adaptations = [other for other in entries if other is not entry and other.kind == "adaptation"]
                yield from _iterate_dependents(entry, adaptations)


def _find_dependency(entry: WorkspaceEntry, target: WorkspaceEntry) -> Dependent | None:
    """Return the effect on `entry` of removing `target`, or None if there is none."""
    if entry.kind == "adaptation":
        base = entry.metadata.get("base")
        adapts_bank_teacher = base == BANK_TEACHER_SPEC and entry.metadata["bank"] == target.name
        needs_target = adapts_bank_teacher if target.kind == "bank" else base == target.name
        action = "be loaded" if entry.status == "finished" else "continue"
        return Dependent(entry, f"adapts {base}, and can no longer {action}") if needs_target else None
    settings = entry.metadata.get("settings", {}) if entry.kind == target.kind == "run" else {}
    if target.name in (settings.get("init"), settings.get("inherit_from")):
        if entry.status in ("finished", "diverged") or (entry.directory / CHECKPOINT_FILENAME).exists():
            return Dependent(entry, "started from it, and keeps working", is_affected=False)
        return Dependent(entry, "can no longer start")
    if entry.kind == "run" and target.kind == "bank" and _is_trained_on(entry, target):
        if entry.status == "finished":
            return Dependent(entry, "still loads and exports, but is no longer scored on this bank's sets")
        return None if entry.status == "diverged" else Dependent(entry, "is unfinished, and can no longer continue")
    return None


def _is_trained_on(run: WorkspaceEntry, bank: WorkspaceEntry) -> bool:
    """Compare content hashes, because `bank` may have been renamed, or rebuilt under its name."""
    try:
        return has_bank_revision(bank.directory, run.metadata["bank_revision"], run.metadata["bank_identity"])
    except UserError:  # the manifest is corrupt
        return run.metadata["bank"] == bank.name


def _ensure_provenance(entry: WorkspaceEntry, bank: WorkspaceEntry) -> None:
    """Write the provenance of `entry` from `bank`, if it is a run of format 1 that has none yet."""
    if entry.kind != "run" or (entry.directory / PROVENANCE_DIRNAME).exists():
        return
    # Only this case needs torch.
    from loopclip.distill.runs.checkpoint import BankNotFoundError, load_run_config
    from loopclip.distill.runs.saved_run import SavedRun

    try:
        run_config = load_run_config(entry.directory)
    except CorruptDataError:  # the run cannot load, with or without the bank
        return
    try:
        with suppress(BankNotFoundError):
            run = SavedRun(entry.directory, run_config, entry.workspace.directory, bank.directory, run_config.steps)
            run.get_teacher_root()
    except CorruptDataError as error:
        raise UserError(
            f"The run {entry.name} has no copy of its teacher yet, and cannot get one from {bank.name}. {error} "
            f"Or remove {entry.name} first."
        ) from error


def _delete_directory(directory: Path) -> int:
    """Delete `directory`, and return the bytes freed. Of a symbolic link, only the link is deleted.

    It is renamed first, so that an interruption leaves no partial entry.
    """
    if directory.is_symlink():
        log_info(f"{directory} is a symbolic link. Its target, {directory.resolve()}, stays.")
        directory.unlink()
        return 0
    freed_bytes = sum(stat.st_size for stat in iterate_file_stats(directory) if stat.st_nlink == 1)
    trash_directory = directory.with_name(TRASH_DIRNAME)
    shutil.rmtree(trash_directory, ignore_errors=True)
    trash_directory.mkdir(exist_ok=True)
    directory.rename(trash_directory / directory.name)
    shutil.rmtree(trash_directory)
    return freed_bytes


def _delete_unused_teachers(workspace: Workspace) -> int:
    """Delete the shared teacher copies of `workspace` that no run uses, and return the bytes freed."""
    if not workspace.teachers_directory.exists():
        return 0
    directories = [path for path in workspace.runs_directory.glob(f"*/{PROVENANCE_DIRNAME}*") if path.is_dir()]
    try:
        used_roots = {get_shared_teacher_root(read_provenance_record(path.parent), workspace) for path in directories}
    except UserError:  # a provenance is corrupt or is being written, so its teacher is unknown
        return 0
    shared_roots = set(filter(_is_shared_teacher_root, workspace.teachers_directory.glob("*")))
    return sum(_delete_directory(root) for root in shared_roots - used_roots)


def _is_shared_teacher_root(path: Path) -> bool:
    """Tell the workspace's copies from the user's own teachers, which share the directory under `--home .`."""
    return bool(re.fullmatch("[0-9a-f]{16}", path.name)) and list(path.glob("*")) == [path / TEACHER_DIRECTORY]
