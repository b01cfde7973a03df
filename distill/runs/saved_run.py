"""`SavedRun`: read access to a run directory, at its final weights or its last checkpoint."""

import json
import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from torch import Tensor

from loopclip.bank.store.reader import Bank, open_bank
from loopclip.distill.config.run_config import RunConfig
from loopclip.distill.runs.checkpoint import (
    compute_tensors_crc,
    load_run_config,
    load_tensors,
    load_training_rows,
    open_run_bank,
)
from loopclip.distill.runs.layout import (
    CHECKPOINT_FILENAME,
    CONFIG_FILENAME,
    PROVENANCE_DIRNAME,
    ROTATION_FILENAME,
    WEIGHTS_FILENAME,
    get_run_status,
    read_tensor_metadata,
)
from loopclip.distill.runs.provenance import RunProvenance, get_teacher_files, write_provenance
from loopclip.distill.student import Student
from loopclip.ledgers.writer import read_ledger_rows
from loopclip.runtime.console import log_info
from loopclip.runtime.device import DeviceContext
from loopclip.runtime.errors import CorruptDataError, UserError
from loopclip.runtime.read_locks import hold_read_lock
from loopclip.runtime.seeding import hash_json
from loopclip.runtime.workspace import PathLike, Workspace, acquire_write_lock, is_writable

STUDENT_KEY_PREFIX = "student."
MAX_LISTED_RUNS = 20


@dataclass
class SavedRun:
    """Holds a read lock on `run_directory` for its lifetime."""

    run_directory: Path
    run_config: RunConfig
    workspace_directory: Path
    bank_location: PathLike | None
    step: int  # of its weights: below `run_config.steps` for a run that is still training or has stopped
    checkpoint: dict[str, Tensor] | None = field(default=None, repr=False)  # read once, as training replaces the file

    def __post_init__(self) -> None:
        hold_read_lock(self.run_directory, owner=self)

    @classmethod
    def find(
        cls, run: PathLike, bank: PathLike | None, home: PathLike | None, require_finished: bool = False
    ) -> "SavedRun":
        """Open `run`, which is a name in the workspace `home` or a path. `bank` is its bank's location, if that moved.

        An unfinished run is opened at its checkpoint, or rejected if `require_finished`.
        """
        run_directory = _find_run_directory(run, Workspace(home))
        name = run_directory.name
        workspace = Workspace(run_directory.parent.parent if run_directory.parent.name == "runs" else home)
        run_config = load_run_config(run_directory)
        finished_run = cls(run_directory, run_config, workspace.directory, bank, run_config.steps)
        status = get_run_status(run_directory, read_ledger_rows(workspace.ledgers_directory / f"{name}.jsonl"))
        if status == "finished":
            return finished_run
        if status == "diverged":
            raise UserError(f"The run {name} diverged, so it has no student. Train another with a lower --lr.")

        state = "is still training" if status == "running" else "has stopped"
        advice = "Wait for it" if status == "running" else f"Continue it with `loopclip distill --name {name}`"
        if require_finished:
            raise UserError(f"The run {name} {state}, and this needs its final weights. {advice}.")
        checkpoint_path = run_directory / CHECKPOINT_FILENAME
        if not checkpoint_path.exists():
            raise UserError(f"The run {name} {state}, and has no checkpoint yet. {advice}.")
        try:
            tensors, metadata = load_tensors(checkpoint_path)
        except CorruptDataError:
            # A race with the trainer, which has just finished or just replaced the checkpoint.
            if (run_directory / WEIGHTS_FILENAME).exists():
                return finished_run
            tensors, metadata = load_tensors(checkpoint_path)
        if metadata.get("stage", 0) < len(run_config.earlier_stages):
            raise UserError(f"The run {name} {state}, and has not reached its last stage yet. {advice}.")
        state_dict = {
            key.removeprefix(STUDENT_KEY_PREFIX): tensor
            for key, tensor in tensors.items()
            if key.startswith(STUDENT_KEY_PREFIX)
        }
        step = metadata["step"]
        log_info(f"The run {name} {state}. This is its checkpoint at step {step:,} of {run_config.steps:,}.")
        return cls(run_directory, run_config, workspace.directory, bank, step, state_dict)

    @cached_property
    def run_config_hash(self) -> str:
        return hash_json(json.loads((self.run_directory / CONFIG_FILENAME).read_bytes()))

    @cached_property
    def content_hash(self) -> str:
        """A hash of the run config and the weights."""
        if self.checkpoint:
            crc = compute_tensors_crc(self.checkpoint, {})
        else:
            crc = read_tensor_metadata(self.run_directory / WEIGHTS_FILENAME)["crc32"]
        return hash_json(self.run_config_hash, crc)

    @cached_property
    def provenance(self) -> RunProvenance:
        """A run of format 1 has none stored, so the first access writes it from the run's bank."""
        if (self.run_directory / PROVENANCE_DIRNAME).exists():
            return RunProvenance.open(self.run_directory, Workspace(self.workspace_directory))
        return self._create_provenance()

    def _create_provenance(self) -> RunProvenance:
        """Write the provenance into the run directory or, if that is read-only, into a temporary directory."""
        bank = self.open_bank()
        directory = self.run_directory
        workspace = Workspace(self.workspace_directory)
        if not is_writable(directory):
            self._temporary_directory = tempfile.TemporaryDirectory()  # deleted with this object
            directory = Path(self._temporary_directory.name)
            workspace = Workspace(directory)
        with acquire_write_lock(directory / PROVENANCE_DIRNAME, blocking=True):
            if not (directory / PROVENANCE_DIRNAME).exists():
                rows = load_training_rows(self.run_directory, self.run_config, bank)
                write_provenance(directory, bank, rows, workspace)
        return RunProvenance.open(directory, workspace)

    def open_bank(self) -> Bank:
        """Open the bank revision that the run trained on."""
        return open_run_bank(self.run_config, self.bank_location, self.workspace_directory)

    def get_teacher_root(self) -> Path:
        """Return the parent of the teacher's directory. Corrupt files are repaired from a bank of the same teacher."""
        try:
            return self.provenance.teacher_root
        except CorruptDataError as corruption_error:
            try:
                bank = open_bank(self.bank_location or self.run_config.bank, self.workspace_directory)
            except UserError:
                raise corruption_error from None
            if get_teacher_files(bank) != self.provenance.record.teacher_files:
                raise
        bank.require_valid_files("teacher/")
        self.provenance.link_or_copy_teacher(bank)
        return self.provenance.teacher_root

    def load_student(self, device_context: DeviceContext) -> Student:
        """Load the student in its own embedding basis, without the Procrustes rotation."""
        student = Student(self.run_config.shape, None)
        student.load_state_dict(self.checkpoint or load_tensors(self.run_directory / WEIGHTS_FILENAME)[0])
        return student.set_device_and_dtype(device_context.device, device_context.dtype).eval()

    def load_rotation(self) -> Tensor:
        """Load the Procrustes rotation, which only a finished run with `keeps_rotation` stores."""
        return load_tensors(self.run_directory / ROTATION_FILENAME)[0]["rotation"]


def _find_run_directory(run: PathLike, workspace: Workspace) -> Path:
    for directory in (workspace.runs_directory / run, Path(run).resolve()):
        if (directory / CONFIG_FILENAME).exists():
            return directory
    run_names = sorted(path.parent.name for path in workspace.runs_directory.glob(f"*/{CONFIG_FILENAME}"))
    listed_names = ", ".join(run_names[:MAX_LISTED_RUNS]) or "none"
    raise UserError(f"There is no run {str(run)!r} in {workspace.directory}. It has: {listed_names}.")
