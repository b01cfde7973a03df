"""The schema of manifest.json, its migration from older formats, and the version history of a source.

A file that the manifest does not list is not part of the bank. A source ID is an index into `Manifest.sources`. An
edited source has one entry for each version, and its unchanged rows stay in the parts that first stored them.
"""

import json
import re
from collections.abc import Iterable, Sequence
from operator import not_
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, StringConstraints, ValidationError
from zlib_ng.zlib_ng import crc32

from loopclip.models.config import TeacherInfo
from loopclip.runtime.config import FrozenConfig, format_validation_error
from loopclip.runtime.errors import CorruptDataError, UserError
from loopclip.runtime.workspace import NAME_PATTERN, PathLike, Workspace, fsync_path, write_text_atomically

FORMAT_VERSION = 3
MANIFEST_FILENAME = "manifest.json"
BACKUP_MANIFEST_FILENAME = "manifest.spare.json"
TRAIN = "train"
HOLDOUT = "holdout"
REPAIR_HINT = "Repeat the command that built the bank: it repairs just the damaged parts."

# No path component starts with a dot, so a manifest cannot point outside its bank.
RelativePath = Annotated[str, StringConstraints(pattern=r"^\w[\w.+-]*(/\w[\w.+-]*)*$")]
FileChecksums = dict[RelativePath, tuple[int, int]]  # path: (bytes, CRC32)


class AugmentationConfig(FrozenConfig):
    """The sampling settings for views after view 0. Replay reads each view's stored parameters instead."""

    seed: int = 0
    min_area: float = 0.4
    max_aspect: float = 4 / 3
    flip_chance: float = 0.5
    colour_chance: float = 0.5
    colour_range: float = 0.2


class StoredSourceOptions(FrozenConfig):
    """The `SourceOptions` that a source was read with. The files of class names and prompts are given as lines."""

    images: str | None = None
    image_column: str | None = None
    caption_column: str | None = None
    label_column: str | None = None
    class_names: tuple[str, ...] | None = None
    prompts: tuple[str, ...] | None = None
    split_column: str | None = None


class SourceEntry(FrozenConfig):
    """One version of a source of images."""

    name: str
    split: str  # TRAIN or an evaluation set's name
    count: int
    fingerprint: str
    classes: tuple[str, ...] = ()
    templates: tuple[str, ...] = ()
    replaces: int | None = None  # the source ID of the previous version
    later_fingerprint: str | None = None  # a second fingerprint that was verified to give the same rows
    location: str | None = None  # hash of the path or URL where it was last read; None if format 1 or 2 stored it
    options: StoredSourceOptions = StoredSourceOptions()

    @property
    def base_name(self) -> str:
        """The name without the `N~` prefix that distinguishes two sources of one name."""
        return re.sub(r"^\d+~", "", self.name)

    @property
    def fingerprints(self) -> tuple[str, str | None]:
        return self.fingerprint, self.later_fingerprint

    def to_request_fields(self) -> dict[str, object]:
        """Return the fields that enter a build request's hash."""
        fields = self.model_dump(include={"split", "count", "fingerprint", "classes", "templates"})
        return fields | {"name": self.base_name}


class TextSourceEntry(FrozenConfig):
    """The texts that one command added with --texts, excluding those already in the bank."""

    names: tuple[str, ...]  # of the files
    fingerprint: str
    revision: int  # the revision that added them
    count: int
    held: int  # the number of held-out texts

    @property
    def part_prefix(self) -> str:
        return f"texts-{self.revision:03}-"


class Part(FrozenConfig):
    """A shard: immutable files that are written together. If `source` is set, it holds that source's samples."""

    name: RelativePath
    files: FileChecksums
    source: int | None = None
    rows: int = 0
    captions: int = 0
    skipped: int = 0
    reused: int = 0  # the number of rows whose features were copied from an earlier row
    kept: int = 0  # the number of unchanged rows retained from the source's previous version
    kept_captions: int = 0
    texts: int = Field(default=0, exclude_if=not_)  # the number of texts, in a part of a TextSourceEntry


class Revision(FrozenConfig):
    """The state of the bank after one command: the first `sources` sources and the first `parts` parts."""

    request: str  # hash of the command's settings and data
    sources: int = 0
    parts: int = 0
    views: int
    splits: dict[str, int] = Field(default_factory=dict)  # the number of usable images in each split
    excluded: int = 0  # the number of excluded training images, such as duplicates of evaluation images
    precision: str
    check_cosine: float | None = None  # the minimum over a sample, against the unmodified teacher in fp32
    consensus: tuple[str, ...] = ()  # the teachers behind the consensus targets
    current: tuple[int, ...] | None = None  # the source IDs in use; None for all
    text_lists: tuple[TextSourceEntry, ...] = Field(default=(), exclude_if=not_)  # including earlier revisions'
    restores: int | None = None  # the revision that `bank revert` returned to
    format_version: int = FORMAT_VERSION  # the format whose rules assigned its splits


class Manifest(FrozenConfig):
    """The content of manifest.json."""

    format_version: int = FORMAT_VERSION
    request: str = ""  # hash of the command that created the bank
    settings: str | None = None  # hash of that command without its sources; None if created in format 1 or 2
    build_locations: tuple[tuple[str, str], ...] = ()  # the split and the location of each of that command's sources
    teacher: TeacherInfo
    layers: tuple[int, ...]  # image blocks whose output is stored, from 0
    grid: int  # patches per side stored beside CLS
    layer_view_count: int | None = None  # `layers` are stored for this many first views; None for every view
    default_view_count: int | None = None  # the count that the build chose because --views was not given
    view_recipe: AugmentationConfig = AugmentationConfig()
    group_by: str | None = None
    limit: int | None = None  # of the command that built it
    srgb: bool = True  # whether color profiles are converted to sRGB; False if created in format 1
    decoder_version: int = 3  # the `version` argument of `decode_image`, fixed when the bank is created
    hashes_reduced: bool = True  # whether a large JPEG is hashed at a reduced size; False if created in format 1
    sources: tuple[SourceEntry, ...] = ()
    parts: tuple[Part, ...] = ()
    revisions: tuple[Revision, ...] = ()
    first_written: FileChecksums = Field(default_factory=dict)  # original checksums of files that a repair changed

    @property
    def tokens(self) -> str:
        """The value of --tokens that corresponds to `grid`."""
        if self.grid == 0:
            return "cls"
        return "all" if self.grid == self.teacher.patches_per_side else f"grid:{self.grid}"

    def save(self, bank_directory: Path) -> None:
        """Write the manifest and its backup to `bank_directory`, each atomically and with a checksum."""
        body = self.model_dump(mode="json") | {"format_version": FORMAT_VERSION}
        text = json.dumps(body | {"crc32": _compute_json_crc(body)}, indent=1)
        for filename in (BACKUP_MANIFEST_FILENAME, MANIFEST_FILENAME):
            write_text_atomically(bank_directory / filename, text)


def read_manifest(bank_directory: Path, filename: str = MANIFEST_FILENAME) -> Manifest:
    """Read, verify and migrate the manifest `filename` in `bank_directory`. Raises CorruptDataError."""
    try:
        body = json.loads((bank_directory / filename).read_bytes())
        if body["format_version"] > FORMAT_VERSION:
            raise UserError(f"The bank {bank_directory.name} has format {body['format_version']}. Upgrade loopclip.")
        if body.pop("crc32") != _compute_json_crc(body):
            raise ValueError("its checksum differs")
        return Manifest.model_validate(_migrate_manifest(body))
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        reason = format_validation_error(error) if isinstance(error, ValidationError) else error
        raise CorruptDataError(f"{bank_directory / filename} is damaged ({reason}). {REPAIR_HINT}") from error


def _migrate_manifest(body: dict[str, Any]) -> dict[str, Any]:
    """Add to `body` the fields that its format left implicit, so that readers need not check the format version."""
    body = dict(body)
    if body["format_version"] == 1:
        body["srgb"] = False
        body["hashes_reduced"] = False
        body["revisions"] = [revision | {"format_version": 1} for revision in body["revisions"]]
    if body["format_version"] <= 2:
        body["decoder_version"] = 2
        # The default was one view on every device, and the manifest does not record whether --views was given.
        if not body["revisions"] or body["revisions"][0]["views"] <= 1:
            body["default_view_count"] = 1
    return body


def load_or_recover_manifest(bank_directory: Path) -> Manifest:
    """Read the manifest in `bank_directory`, restoring it from its backup if it is corrupt.

    The caller must hold the bank's write lock.
    """
    try:
        return read_manifest(bank_directory)
    except CorruptDataError as error:
        try:
            backup = read_manifest(bank_directory, BACKUP_MANIFEST_FILENAME)
        except CorruptDataError:
            raise CorruptDataError(
                f"Both manifests of {bank_directory} are damaged. Restore the bank from a copy."
            ) from error
    backup.save(bank_directory)
    return backup


def find_bank_directory(workspace: Workspace, bank: PathLike | None) -> Path:
    """Return the directory of `bank`, a name in `workspace` or a path. None selects the newest bank."""
    manifest_paths = sorted(
        workspace.banks_directory.glob("*/manifest*.json"), key=lambda path: path.stat().st_mtime_ns
    )
    if bank is None:
        if not manifest_paths:
            raise UserError(f"There is no bank in {workspace.directory}. Make one with `loopclip bank build`.")
        return manifest_paths[-1].parent
    if isinstance(bank, str) and NAME_PATTERN.fullmatch(bank) and is_bank_directory(workspace.get_bank_directory(bank)):
        return workspace.get_bank_directory(bank)
    if is_bank_directory(Path(bank)):
        return Path(bank).resolve()
    bank_names = ", ".join(sorted({path.parent.name for path in manifest_paths})) or "none"
    raise UserError(
        f"There is no bank {str(bank)!r}. Give a bank's directory, or a name in {workspace.directory}: {bank_names}."
    )


def is_bank_directory(directory: Path) -> bool:
    return (directory / MANIFEST_FILENAME).exists() or (directory / BACKUP_MANIFEST_FILENAME).exists()


def compute_file_crc(path: Path) -> int:
    """Return the CRC32 of the file at `path`."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = crc32(block, crc)
    return crc


def sync_and_checksum(bank_directory: Path, paths: Iterable[Path]) -> FileChecksums:
    """Flush `paths` to disk, and return their sizes and CRCs, keyed by path relative to `bank_directory`."""
    paths = sorted(paths)
    for path in (*paths, *{path.parent for path in paths}):
        fsync_path(path)
    return {
        path.relative_to(bank_directory).as_posix(): (path.stat().st_size, compute_file_crc(path)) for path in paths
    }


def _compute_json_crc(body: object) -> int:
    return crc32(json.dumps(body, sort_keys=True).encode())


def list_source_versions(manifest: Manifest, source_id: int) -> list[int]:
    """Return `source_id` and the IDs of the versions that it replaced, newest first."""
    source_ids = [source_id]
    while True:
        replaced_id = manifest.sources[source_ids[-1]].replaces
        if replaced_id is None or replaced_id >= source_ids[-1]:
            return source_ids
        source_ids.append(replaced_id)


def find_first_revision(manifest: Manifest, source_id: int) -> int:
    """Return the number, from 1, of the revision that added the first version of `source_id`."""
    first_source_id = list_source_versions(manifest, source_id)[-1]
    return next(
        revision_number
        for revision_number, revision in enumerate(manifest.revisions, 1)
        if first_source_id < revision.sources
    )


def build_label_map(old_classes: Sequence[str], new_classes: Sequence[str]) -> np.ndarray:
    """Return an array that maps a label in `old_classes` to its label in `new_classes`, or to -1.

    It has one extra element, so that the label -1 maps to -1.
    """
    label_by_name = {name: label for label, name in enumerate(new_classes)}
    # Two classes may share a name, and then only their indices distinguish them.
    labels = [
        old_label if old_label < len(new_classes) and new_classes[old_label] == name else label_by_name.get(name, -1)
        for old_label, name in enumerate(old_classes)
    ]
    return np.array([*labels, -1])
