"""Saving and loading a run's files: checkpoints and other tensors, the run config and the training data selection.

Tensors are stored as safetensors, with a format version and a CRC32 in the metadata.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from loopclip.bank.query import select_training_rows
from loopclip.bank.store.manifest import find_bank_directory, is_bank_directory
from loopclip.bank.store.reader import Bank, BankTexts, open_bank
from loopclip.distill.config.run_config import FORMAT_VERSION, RunConfig, migrate_run_config
from loopclip.distill.runs.layout import (
    CONFIG_FILENAME,
    RETRAIN_ADVICE,
    ROWS_FILENAME,
    TENSOR_FILE_ERRORS,
    TEXTS_FILENAME,
    make_corrupt_file_error,
)
from loopclip.distill.runs.provenance_record import has_bank_revision
from loopclip.runtime.config import format_validation_error
from loopclip.runtime.errors import CorruptDataError, UserError
from loopclip.runtime.workspace import PathLike, Workspace, write_atomically, write_text_atomically


class BankNotFoundError(UserError):
    """A run's bank is missing, or a different bank has its name."""


def save_tensors(path: Path, tensors: Mapping[str, Tensor], **metadata: Any) -> None:
    """Write `tensors` and the JSON-compatible `metadata` to `path` atomically."""
    host_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata["format_version"] = FORMAT_VERSION
    # One metadata key, because safetensors writes several in a random order.
    header = {"loopclip": json.dumps(metadata | {"crc32": compute_tensors_crc(host_tensors, metadata)})}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(host_tensors, header))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and metadata that `save_tensors` wrote to `path`, after verifying their checksum."""
    try:
        with safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()["loopclip"])
            _check_format_version(path, metadata["format_version"])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if metadata.pop("crc32") != compute_tensors_crc(tensors, metadata):
            raise ValueError("its checksum differs")
    except TENSOR_FILE_ERRORS as error:
        raise make_corrupt_file_error(path, error) from error
    return tensors, metadata


def compute_tensors_crc(tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> int:
    """Compute the CRC32 of `metadata` and of the names and bytes of `tensors`."""
    crc = crc32(json.dumps([metadata, sorted(tensors)], sort_keys=True).encode())
    for name in sorted(tensors):
        crc = crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return crc


def _check_format_version(path: Path, format_version: int) -> None:
    if format_version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {format_version}, and this loopclip reads up to {FORMAT_VERSION}. Upgrade loopclip."
        )


def save_run_config(run_directory: Path, run_config: RunConfig, rows: np.ndarray, texts: BankTexts) -> None:
    """Write `run_config`, with the training `rows` and `texts` where the bank alone does not determine them."""
    if texts:
        save_tensors(run_directory / TEXTS_FILENAME, {"numbers": torch.tensor(texts.text_indices)})
    if run_config.settings.where:
        save_tensors(run_directory / ROWS_FILENAME, {"rows": torch.tensor(rows)})
    write_text_atomically(run_directory / CONFIG_FILENAME, run_config.model_dump_json(indent=1))


def load_run_config(run_directory: Path) -> RunConfig:
    """Read the config in `run_directory`, migrated to the current format."""
    path = run_directory / CONFIG_FILENAME
    try:
        fields = json.loads(path.read_bytes())
        _check_format_version(path, fields["format_version"])
        return RunConfig.model_validate(migrate_run_config(fields))
    except (ValueError, KeyError, TypeError) as error:
        reason = format_validation_error(error) if isinstance(error, ValidationError) else error
        raise CorruptDataError(f"{path} is corrupt ({reason}). {RETRAIN_ADVICE}") from error


def open_run_bank(run_config: RunConfig, bank_location: PathLike | None, home: PathLike | None) -> Bank:
    """Open the bank revision that `run_config` pins, at `bank_location` or else in the workspace `home`."""
    workspace = Workspace(home)
    if bank_location is None and not is_bank_directory(workspace.get_bank_directory(run_config.bank)):
        raise BankNotFoundError(
            f"The run's bank, {run_config.bank}, is not in {workspace.directory}. Give its path as --bank."
        )
    bank_directory = find_bank_directory(workspace, bank_location or run_config.bank)
    if not has_run_revision(bank_directory, run_config):
        raise BankNotFoundError(f"{bank_directory} is not the bank that this run trained on. Give that one as --bank.")
    return open_bank(bank_directory, home, run_config.bank_revision)


def has_run_revision(bank_directory: Path, run_config: RunConfig) -> bool:
    """Return whether the bank in `bank_directory` has the revision that `run_config` pins, by content hash."""
    return has_bank_revision(bank_directory, run_config.bank_revision, run_config.bank_identity)


def load_training_rows(run_directory: Path, run_config: RunConfig, bank: Bank) -> np.ndarray:
    """Return the rows of `bank` that the run in `run_directory` trains on."""
    where = run_config.settings.where
    if where and run_config.format_version > 1:
        return load_tensors(run_directory / ROWS_FILENAME)[0]["rows"].numpy()
    rows = select_training_rows(bank, where)
    if len(rows) != run_config.train_images:
        raise UserError(
            f"The --where of {run_directory.name} no longer selects the rows it trained on: it gives {len(rows):,}, "
            f"not {run_config.train_images:,}. {RETRAIN_ADVICE}"
        )
    return rows


def load_training_texts(run_directory: Path, run_config: RunConfig, bank: Bank) -> BankTexts:
    """Return the texts of `bank` that the run in `run_directory` trains on without an image."""
    if not run_config.train_texts:
        return BankTexts(bank, np.zeros(0, np.int64))
    return BankTexts(bank, load_tensors(run_directory / TEXTS_FILENAME)[0]["numbers"].numpy())
