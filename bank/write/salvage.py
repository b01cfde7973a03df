"""Keeping the completed parts of a pending revision whose data has changed. The next attempt copies their features."""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from loopclip.bank.store.arrays import ZARR_DIRECTORY
from loopclip.bank.store.manifest import Manifest, Part, Revision
from loopclip.bank.store.reader import Bank

SALVAGE_DIRECTORY = "salvaged"
PRECISION_FILE = "precision"  # beside the completion records


def salvage_parts(bank_directory: Path, record_paths: Iterable[Path]) -> None:
    """Move the completion records `record_paths` and their parts' arrays to a directory that no attempt overwrites."""
    directory = bank_directory / SALVAGE_DIRECTORY / uuid.uuid4().hex
    for record_path in record_paths:
        with suppress(FileNotFoundError, ValueError):  # an incomplete part is extracted again
            part = Part.model_validate_json(record_path.read_bytes())
            if part.rows:
                (directory / ZARR_DIRECTORY).mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):  # formats 1 and 2 have no precision file
                    (directory / PRECISION_FILE).write_bytes(record_path.with_name(PRECISION_FILE).read_bytes())
                (bank_directory / ZARR_DIRECTORY / part.name).rename(directory / ZARR_DIRECTORY / part.name)
                record_path.rename(directory / record_path.name)
        record_path.unlink(missing_ok=True)


def open_salvaged_parts(bank_directory: Path, manifest: Manifest, precision: str | None) -> list[Bank]:
    """Open the valid parts that were computed in `precision`, or in any if it is None, as banks without splits."""
    banks = []
    for directory in sorted((bank_directory / SALVAGE_DIRECTORY).glob("*/")):
        precision_path = directory / PRECISION_FILE
        if precision and not (precision_path.exists() and precision_path.read_text() == precision):
            continue
        parts = [Part.model_validate_json(path.read_bytes()) for path in sorted(directory.glob("*.json"))]
        unverified_bank = _open_parts(directory, manifest, parts)
        valid_parts = [part for part in parts if _has_valid_arrays(unverified_bank, part)]
        if valid_parts:
            banks.append(_open_parts(directory, manifest, valid_parts))
    return banks


def _has_valid_arrays(bank: Bank, part: Part) -> bool:
    array_paths = [path for path in part.files if path.startswith(ZARR_DIRECTORY)]
    return not any(bank.find_corrupt_files(array_paths, verify_checksums=True))


def _open_parts(directory: Path, manifest: Manifest, parts: list[Part]) -> Bank:
    revision = Revision(request="", parts=len(parts), views=1, precision="")
    return Bank(directory, manifest=manifest.model_copy(update={"parts": tuple(parts), "revisions": (revision,)}))
