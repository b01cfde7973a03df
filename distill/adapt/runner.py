"""The part that all `adapt` commands share: naming an adaptation, writing its ledger and saving its adapters."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loopclip.distill.runs.checkpoint import save_tensors
from loopclip.distill.runs.layout import ADAPTER_FILENAME, BANK_TEACHER_SPEC, CHECKPOINT_FILENAME, CONFIG_FILENAME
from loopclip.distill.runs.loading import LoadedModel
from loopclip.evals.adapt.lora import Adapters, LoraConfig, attach_adapters
from loopclip.evals.contamination import SplitFingerprints
from loopclip.ledgers.writer import LedgerWriter, get_library_versions
from loopclip.runtime.config import FrozenConfig, ensure_list
from loopclip.runtime.console import log_info
from loopclip.runtime.device import handle_out_of_memory
from loopclip.runtime.errors import UserError
from loopclip.runtime.seeding import derive_seed, hash_json, validate_seed
from loopclip.runtime.sql import Row
from loopclip.runtime.workspace import Workspace, acquire_write_lock, slugify

ADDED_MODULE_PREFIX = "added."


class TrainingOutput(NamedTuple):
    """What a training function returns for one seed."""

    rows: list[Row]  # dataset, metric, images, score_before, score_after and the task's own columns
    fingerprints: SplitFingerprints  # of the training images
    added_module: torch.nn.Module | None = None  # trained together with the adapters


class AdaptationResult(list[Row]):
    """The `adapt` ledger rows of all seeds. With one seed, it can be passed to any function that takes a model."""

    def __init__(self, rows: Iterable[Row] = (), folders: Iterable[Path] = ()) -> None:
        super().__init__(rows)
        self.folders = [directory.resolve() for directory in folders]  # one for each seed

    def __fspath__(self) -> str:
        if len(self.folders) != 1:
            raise UserError(f"This result has {len(self.folders)} adaptations, one a seed. Give one of its `folders`.")
        return str(self.folders[0])


TrainFunction = Callable[[Adapters, int, Path], TrainingOutput]  # takes the adapters, a seed and a checkpoint path


def get_base_metadata(base: LoadedModel) -> dict[str, str | None]:
    """Return the metadata by which an adaptation finds `base` again."""
    bank_name = base.bank_opener().name if base.bank_opener and base.spec == BANK_TEACHER_SPEC else None
    return {"base": base.spec, "base_identity": base.content_hash, "bank": bank_name}


@dataclass(kw_only=True)
class AdaptationRunner:
    """Adapts `base` to `task` once for each seed."""

    task: str
    base: LoadedModel
    config: FrozenConfig
    lora_config: LoraConfig | None  # None: the base stays frozen
    data_fingerprint: str
    template: str | None
    workspace: Workspace

    def run_seeds(self, seeds: Sequence[int] | int, name: str | None, train_fn: TrainFunction) -> AdaptationResult:
        """Call `train_fn` for each of `seeds`, and save its adapters and ledger. A finished seed is only read.

        With several seeds, `name` gets the suffix `-sSEED`. If it is None, it is derived from the configuration.
        """
        seeds = [validate_seed(seed) for seed in dict.fromkeys(ensure_list(seeds))]
        if not seeds:
            raise UserError("`seeds` is empty. Give at least one seed.")
        if self.base.run and self.base.run.checkpoint:
            raise UserError(
                f"The run {self.base.run.run_directory.name} has not finished, and adapters fit only the weights that "
                "they were trained on. Let it finish first."
            )
        device_context = self.base.embedder.device_context
        config_hash = hash_json(
            self.task, self.base.content_hash, self.config.model_dump(), self.data_fingerprint, device_context.precision
        )[:8]
        rows = []
        directories = []
        for seed in seeds:
            run_name = self._resolve_name(f"{name}-s{seed}" if name and len(seeds) > 1 else name, seed, config_hash)
            with (
                device_context.use_deterministic_algorithms(),
                handle_out_of_memory("Lower --batch-size, or --micro-batch for grounding."),
            ):
                rows += self._run_seed(run_name, config_hash, seed, train_fn)
            directories.append(self.workspace.get_run_directory(run_name))
        return AdaptationResult(rows, directories)

    def _resolve_name(self, name: str | None, seed: int, config_hash: str) -> str:
        if not name:
            default_name = f"{slugify(self.base.name)}-{self.task}-s{seed}-{config_hash[:6]}"
            name = self.workspace.get_available_run_name(default_name)
        if self.workspace.is_run_removed(name):
            raise UserError(
                f"The name {name} stays with the ledger {self.workspace.get_ledger_path(name)}. Use another --name."
            )
        return name

    def _run_seed(self, name: str, config_hash: str, seed: int, train_fn: TrainFunction) -> list[Row]:
        run_directory = self.workspace.get_run_directory(name)
        device_context = self.base.embedder.device_context
        with acquire_write_lock(run_directory):
            ledger = self._open_ledger(name, config_hash, seed)
            if any(row["kind"] == "end" for row in ledger.rows):
                log_info(f"The adaptation {name} is already done.")
                return [row for row in ledger.rows if row["kind"] == "adapt"]
            if device_context.precision == "fp16":
                raise UserError("--precision fp16 needs loss scaling, which adaptation lacks. Use bf16 or fp32.")
            log_info(f"Adaptation {name}, on {device_context.describe_hardware()}, in {device_context.precision}.")

            start_time = time.monotonic()
            checkpoint_path = run_directory / f"{config_hash}-{seed}-{CHECKPOINT_FILENAME}"
            with torch.random.fork_rng([device_context.device] if device_context.is_cuda else []):
                torch.manual_seed(derive_seed(seed, "adapters"))
                model = self.base.embedder.model
                adapter_context = (
                    attach_adapters(model, self.lora_config) if self.lora_config else nullcontext(Adapters())
                )
                with adapter_context as adapters:
                    output = train_fn(adapters, seed, checkpoint_path)
            parameters = [*adapters.parameters(), *(output.added_module.parameters() if output.added_module else ())]
            if not all(parameter.isfinite().all() for parameter in parameters):
                raise UserError(f"The adaptation {name} diverged: its weights are not finite. Try a lower --lr.")
            self._save_adapters(run_directory, adapters.get_tensors(), output, seed)
            totals = {
                "seconds": round(time.monotonic() - start_time, 3),
                "trainable_params": sum(parameter.numel() for parameter in parameters),
            }

            # The ledger is written last, so that a failed attempt leaves its name free for other settings.
            ledger.append(
                "start",
                step=0,
                config=self.config.model_dump(mode="json"),
                hardware=device_context.describe_hardware(),
                precision=device_context.precision,
                versions=get_library_versions(),
            )
            rows = [ledger.append("adapt", **totals, **row) for row in output.rows]
            ledger.append("end", status="finished", **totals)
            checkpoint_path.unlink(missing_ok=True)
        return rows

    def _open_ledger(self, name: str, config_hash: str, seed: int) -> LedgerWriter:
        """Open the ledger of `name`, which must not belong to a distillation run or another `config_hash` or `seed`."""
        base = self.base
        base_identity = base.run.run_config.get_ledger_identity(name) if base.run else {"teacher": base.teacher.name}
        identity = base_identity | {
            "run": name,
            "task": self.task,
            "base": base.name,
            "seed": seed,
            "setup": config_hash,
        }
        ledger = LedgerWriter(self.workspace.get_ledger_path(name), identity)
        is_distillation_run = (self.workspace.get_run_directory(name) / CONFIG_FILENAME).exists()
        if is_distillation_run or any((row["setup"], row["seed"]) != (config_hash, seed) for row in ledger.rows):
            raise UserError(
                f"The name {name} belongs to a run with other settings, data or weights. Use another --name."
            )
        return ledger

    def _save_adapters(
        self, run_directory: Path, tensors: dict[str, Tensor], output: TrainingOutput, seed: int
    ) -> None:
        fingerprints = output.fingerprints
        tensors["contents"] = torch.from_numpy(np.concatenate([records["content"] for records in fingerprints]))
        tensors["signatures"] = torch.from_numpy(fingerprints.without_thumbnails["signature"].copy())
        tensors["thumbnail_marks"] = torch.from_numpy(fingerprints.with_thumbnails.view(np.uint8))
        if output.added_module:
            tensors |= output.added_module.state_dict(prefix=ADDED_MODULE_PREFIX)
        save_tensors(
            run_directory / ADAPTER_FILENAME,
            tensors,
            task=self.task,
            **get_base_metadata(self.base),
            seed=seed,
            data=self.data_fingerprint,
            template=self.template,
            settings=self.config.model_dump(mode="json"),
        )
