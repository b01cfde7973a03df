"""Reading the files of --texts, and writing the parts that hold their new lines."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import compress, islice
from pathlib import Path

import numpy as np

from loopclip.bank.sources.filesystem import iterate_nonempty_lines, to_absolute_path
from loopclip.bank.store.arrays import ArrayWriter
from loopclip.bank.store.manifest import HOLDOUT, TRAIN, Part, TextSourceEntry, sync_and_checksum
from loopclip.bank.store.reader import Bank, hash_texts
from loopclip.bank.store.tables import to_vector_column, write_table
from loopclip.bank.write.cursor import Cursor
from loopclip.bank.write.extractor import Extractor
from loopclip.bank.write.holdout import compute_holdout_size
from loopclip.bank.write.inputs import SourceSpecs
from loopclip.bank.write.pipeline import WorkStream
from loopclip.models.config import TeacherInfo
from loopclip.runtime.console import Progress
from loopclip.runtime.errors import UserError
from loopclip.runtime.parallel import iterate_batches

TEXT_BATCH_SIZE = 2048


@dataclass(frozen=True)
class TextFiles:
    """The concatenated files of one command's --texts. Only a hash of each line stays in memory."""

    paths: tuple[Path, ...]
    line_hashes: np.ndarray

    @classmethod
    def from_paths(cls, texts: SourceSpecs) -> "TextFiles | None":
        """Hash the lines of the files `texts`. Returns None if there are no files."""
        paths = tuple(map(to_absolute_path, [texts] if isinstance(texts, str | os.PathLike) else texts))
        hashes_by_file = [hash_texts(iterate_nonempty_lines(path)) for path in paths]
        for path, line_hashes in zip(paths, hashes_by_file, strict=True):
            if not path.is_file():
                raise UserError(f"{path} can be read only once. Save its lines in a file, and give that as --texts.")
            if not len(line_hashes):
                raise UserError(f"--texts {path} holds no text. Write one text on each line.")
        return cls(paths, np.concatenate(hashes_by_file)) if paths else None

    @cached_property
    def fingerprint(self) -> str:
        hasher = sha256()
        for line in self.iterate_lines():
            hasher.update(f"{line}\n".encode())
        return hasher.hexdigest()[:16]

    def iterate_lines(self) -> Iterator[str]:
        return (line for path in self.paths for line in iterate_nonempty_lines(path))


class NewTexts:
    """The first occurrence in `text_files` of each text that `bank` lacks. The lowest hashes fill up the hold-out."""

    def __init__(self, text_files: TextFiles, bank: Bank | None) -> None:
        stored_metadata = bank.read_text_metadata() if bank else np.zeros((0, 2), np.int64)
        line_hashes = text_files.line_hashes
        sorted_hashes, first_indices = np.unique(line_hashes, return_index=True)
        new_indices = first_indices[~np.isin(sorted_hashes, stored_metadata[:, 0])]
        is_new = np.zeros(len(line_hashes), bool)
        is_new[new_indices] = True
        holdout_count = compute_holdout_size(len(stored_metadata) + len(new_indices)) - stored_metadata[:, 1].sum()
        is_held_out = np.zeros(len(line_hashes), bool)
        is_held_out[new_indices[:holdout_count]] = True
        self.metadata = np.stack([line_hashes[is_new], is_held_out[is_new]], 1)  # [N, 2]
        self._text_files = text_files
        self._cursor = Cursor(lambda start: islice(compress(text_files.iterate_lines(), is_new), start, None))

    def to_text_entry(self, revision_number: int) -> TextSourceEntry:
        return TextSourceEntry(
            names=tuple(path.name for path in self._text_files.paths),
            fingerprint=self._text_files.fingerprint,
            revision=revision_number,
            count=len(self.metadata),
            held=int(self.metadata[:, 1].sum()),
        )

    def extract_part(self, name: str, start: int, size: int, extractor: Extractor, progress: Progress) -> WorkStream:
        """Write the part `name` with `size` new texts from the index `start`, and their features."""
        texts = list(self._cursor.read_range(start, size))
        metadata = self.metadata[start : start + size]
        if not np.array_equal(hash_texts(texts), metadata[:, 0]):
            raise UserError("A file of --texts changed while it was being read. Give a copy that does not change.")
        feature_batches: list[np.ndarray] = []
        for text_batch in iterate_batches(texts, TEXT_BATCH_SIZE):
            yield extractor.create_text_step(text_batch, progress.advance, feature_batches.append)
        yield lambda: _write_text_part(
            extractor.output_directory, name, texts, metadata, np.concatenate(feature_batches)
        )


def _write_text_part(
    output_directory: Path, name: str, texts: list[str], metadata: np.ndarray, features: np.ndarray
) -> Part:
    arrays = ArrayWriter(output_directory, name)
    arrays.append("index", metadata)
    arrays.append_bytes("text", [text.encode() for text in texts])
    arrays.append("pooled", features)
    rows = [
        {"text": text, "split": HOLDOUT if is_held_out else TRAIN}
        for text, is_held_out in zip(texts, metadata[:, 1], strict=True)
    ]
    table_path = write_table(output_directory, "texts", name, rows, {"embedding": to_vector_column(features)})
    return Part(name=name, files=sync_and_checksum(output_directory, [table_path, *arrays.close()]), texts=len(texts))


def get_text_fingerprints(text_files: TextFiles | None) -> Sequence[str]:
    """Return the values that `text_files` adds to a request hash."""
    return [text_files.fingerprint] if text_files else []


def require_text_tower(teacher: TeacherInfo) -> None:
    if not teacher.has_text:
        raise UserError(f"--texts needs a text tower, and {teacher.name} has none. Build a bank with a CLIP teacher.")
