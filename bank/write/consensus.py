"""The command `bank consensus`: aligning several teachers' features by generalized Procrustes, and averaging them."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from loopclip.bank.store.arrays import ArrayWriter
from loopclip.bank.store.manifest import TRAIN, Part, sync_and_checksum
from loopclip.bank.store.reader import Bank, open_bank, split_into_chunks
from loopclip.bank.write.commit import (
    commit_revision,
    create_pending_revision,
    load_existing_manifest,
    make_name_conflict_error,
)
from loopclip.bank.write.hash_index import HashIndex
from loopclip.bank.write.splits import append_splits_part
from loopclip.runtime.console import Progress, log_info
from loopclip.runtime.errors import UserError
from loopclip.runtime.linalg import solve_orthogonal_procrustes
from loopclip.runtime.seeding import hash_json
from loopclip.runtime.workspace import PathLike, Workspace, acquire_write_lock, link_or_copy

MAX_ITERATIONS = 200
CONVERGENCE_TOLERANCE = 1e-9


def consensus_bank(banks: Sequence[PathLike], *, name: str | None = None, home: PathLike | None = None) -> Bank:
    """Create the bank `name`: the first of `banks`, plus the aligned mean of all their features as a target.

    The first bank remains the reference for text features and scores.
    """
    input_banks = [open_bank(bank, home) for bank in ([banks] if isinstance(banks, str | os.PathLike) else banks)]
    if len({bank.content_hash for bank in input_banks}) < max(len(input_banks), 2):
        raise UserError("A consensus takes two or more different banks, as in `bank consensus FIRST SECOND`.")
    reference = input_banks[0]
    if reference.revision.consensus:
        raise UserError(f"{reference.name} is a consensus already. Start from its teacher's own bank.")
    request_hash = hash_json([bank.content_hash for bank in input_banks])
    name = name or f"{reference.name[:100]}-consensus-{request_hash[:6]}"
    bank_directory = Workspace(home).get_bank_directory(name)
    with acquire_write_lock(bank_directory):
        manifest = load_existing_manifest(bank_directory)
        if manifest:
            if manifest.request != request_hash:
                raise make_name_conflict_error(bank_directory)
            if not Bank(bank_directory).verify_all_files():
                manifest.save(bank_directory)
                log_info(f"The bank {name} is already built.")
                return Bank(bank_directory)
            if len(manifest.revisions) > reference.revision_number + 1:
                raise UserError(
                    f"{name} is damaged, and rebuilding it would drop what `bank add` added. Use a new --name."
                )
            log_info(f"The bank {name} is damaged, so it is rebuilt.")
        temporary_directory = bank_directory.parent / ".drafts" / name
        shutil.rmtree(temporary_directory, ignore_errors=True)
        try:
            _write_consensus_bank(temporary_directory, request_hash, input_banks)
            shutil.rmtree(bank_directory, ignore_errors=True)
            temporary_directory.rename(bank_directory)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)
    return Bank(bank_directory)


def fit_generalized_procrustes(gram: np.ndarray, embed_dims: Sequence[int]) -> np.ndarray:
    """Return each teacher's rotation onto the mean of all, stacked as [sum(embed_dims), embed_dims[0]].

    `gram` is XᵀX of the teachers' concatenated features, which is all that the iterations need of the data.
    """
    rotations = np.eye(len(gram), embed_dims[0])  # the mean starts as the first teacher
    previous_objective = 0.0
    for _ in range(MAX_ITERATIONS):
        cross_covariances = np.split(gram @ rotations, np.cumsum(embed_dims)[:-1])
        rotations = np.concatenate([solve_orthogonal_procrustes(matrix) for matrix in cross_covariances])
        objective = float((gram @ rotations * rotations).sum())
        if objective - previous_objective <= CONVERGENCE_TOLERANCE * objective:
            break
        previous_objective = objective
    return rotations


class _PartnerBank:
    """Looks up the features of `bank`, which has another teacher than `reference`, by content hash."""

    def __init__(self, bank: Bank, reference: Bank) -> None:
        if bank.revision.views < reference.revision.views:
            raise UserError(
                f"{bank.name} has fewer views than {reference.name}. "
                f"Run `bank add --bank {bank.name} --views {reference.revision.views}`."
            )
        self._bank = bank
        self._reference_name = reference.name
        self._rows = np.concatenate([bank.get_part_rows(part) for part in bank.training_parts])
        self._content_index = HashIndex(bank.read_content_hashes(self._rows))

    def read_features(self, content_hashes: np.ndarray, view_index: int) -> np.ndarray:
        indices = self._content_index.find_first_indices(content_hashes)
        if (indices < 0).any():
            raise UserError(
                f"{self._bank.name} lacks some training images of {self._reference_name}. "
                "Build every bank from the same --data and --limit, with one release of loopclip."
            )
        return self._bank.read_features("pooled", self._rows[indices], view_index)


def _write_consensus_bank(bank_directory: Path, request_hash: str, banks: Sequence[Bank]) -> None:
    reference = banks[0]
    partners = [_PartnerBank(bank, reference) for bank in banks[1:]]
    embed_dims = [bank.teacher.embed_dim for bank in banks]

    def read_concatenated_features(rows: np.ndarray, view_index: int) -> np.ndarray:
        content_hashes = reference.read_metadata(rows).content_hash
        features = [reference.read_features("pooled", rows, view_index)]
        features += [partner.read_features(content_hashes, view_index) for partner in partners]
        return np.concatenate(features, 1, dtype=np.float32)

    training_rows = reference.get_split_rows(TRAIN)
    gram = np.zeros((sum(embed_dims), sum(embed_dims)))
    with Progress("aligning", len(training_rows), "images") as progress:
        for rows in split_into_chunks(training_rows):
            features = read_concatenated_features(rows, 0)
            gram += features.T @ features
            progress.advance(len(rows))
    rotations = fit_generalized_procrustes(gram, embed_dims).astype(np.float32)
    if len(training_rows) < 2 * max(embed_dims):
        log_info(f"{len(training_rows):,} images are few for {max(embed_dims):,} dimensions: the alignment overfits.")

    reference.require_valid_files()
    for path in reference.files:
        link_or_copy(reference.root / path, bank_directory / path)
    parts = list(reference.parts)
    current_rows = np.sort(np.concatenate([reference.get_source_rows(source_id) for source_id in reference.source_ids]))
    for part in reference.training_parts:
        arrays = ArrayWriter(bank_directory, part.name, is_new_group=False)
        part_rows = reference.get_part_rows(part)
        used_rows = reference.filter_rows_in_part(part, current_rows)
        for view_index in range(reference.revision.views):
            # A retired row keeps the reference's features: it is never trained on, and other banks may lack its image.
            targets = reference.read_features("pooled", part_rows, view_index).astype(np.float32)
            targets[used_rows - part_rows[0]] = read_concatenated_features(used_rows, view_index) @ rotations
            targets /= np.linalg.norm(targets, axis=1, keepdims=True)
            arrays.append(f"view{view_index}_consensus", targets.astype(np.float16))
        parts.append(Part(name=f"{part.name}-consensus", files=sync_and_checksum(bank_directory, arrays.close())))
    manifest = reference.manifest.model_copy(update={"request": request_hash, "settings": None, "parts": tuple(parts)})
    changes = {"request": request_hash, "restores": None, "consensus": tuple(bank.teacher.name for bank in banks)}
    pending_revision = create_pending_revision(bank_directory, manifest, reference.revision.model_copy(update=changes))
    commit_revision(bank_directory, append_splits_part(pending_revision))
