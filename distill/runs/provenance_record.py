"""Which teacher, data and bank revision a run came from. Unlike `provenance`, this module needs no torch."""

import json
from operator import not_
from pathlib import Path

from pydantic import Field

from loopclip.bank.store.manifest import FileChecksums, RelativePath, read_manifest
from loopclip.bank.store.reader import Bank
from loopclip.distill.runs.layout import PROVENANCE_DIRNAME, make_corrupt_file_error
from loopclip.models.config import TeacherInfo
from loopclip.runtime.config import FrozenConfig
from loopclip.runtime.seeding import hash_json
from loopclip.runtime.workspace import Workspace

PROVENANCE_FILENAME = "origin.json"


class ProvenanceRecord(FrozenConfig):
    """The contents of origin.json. The name of each file of fingerprints ends with its CRC32."""

    teacher: TeacherInfo
    teacher_files: FileChecksums
    sources: tuple[str, ...]  # including those of the run's ancestors
    seen: tuple[RelativePath, ...]  # files of image fingerprints: the ancestors', then the run's own
    # Files of fingerprints with thumbnails, in the same order. Their images are not in `seen`. Empty before format 3.
    seen_thumbnails: tuple[RelativePath, ...] = ()
    seen_texts: RelativePath | None = Field(default=None, exclude_if=not_)  # one file of text ids, with the ancestors'


def read_provenance_record(run_directory: Path) -> ProvenanceRecord:
    """Read the record in `run_directory`, and verify its checksum."""
    path = run_directory / PROVENANCE_DIRNAME / PROVENANCE_FILENAME
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("digest") != hash_json(fields):
            raise ValueError("its checksum differs")
        return ProvenanceRecord.model_validate(fields)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise make_corrupt_file_error(path, error) from error


def get_shared_teacher_root(record: ProvenanceRecord, workspace: Workspace) -> Path:
    """Return `workspace`'s single copy of the teacher of `record`, used on a file system without hard links."""
    return workspace.teachers_directory / hash_json(record.teacher_files)


def has_bank_revision(bank_directory: Path, revision_number: int, content_hash: str) -> bool:
    """Return whether the bank in `bank_directory` has a revision `revision_number` with `content_hash`."""
    manifest = read_manifest(bank_directory)
    if revision_number > len(manifest.revisions):
        return False
    return Bank(bank_directory, revision_number, manifest).content_hash == content_hash
