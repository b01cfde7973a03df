"""The embeddings of an unfinished `embed`, in append-only files and keyed by the checksum of each image's bytes.

A key depends on neither an image's name nor its position, so finished work stays valid when the source changes.
"""

import hashlib
import uuid
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from loopclip.bank.write.hash_index import HashIndex
from loopclip.runtime.errors import UserError

CHECKSUM_BYTES = 8
CRC_BYTES = 4
READ_CHUNK_SIZE = 4096  # entries


def compute_checksum(data: bytes) -> int:
    return truncate_digest(hashlib.sha256(data).digest())


def truncate_digest(digest: bytes) -> int:
    """Return the first bytes of a SHA-256 `digest` as a signed 64-bit integer."""
    return int.from_bytes(digest[:CHECKSUM_BYTES], signed=True)


class EmbeddingLog:
    """The log files in `directory`. Each writer has its own, and each entry a CRC, so a crash loses only its tail."""

    def __init__(self, directory: Path, embed_dim: int) -> None:
        self.directory = directory
        self.dtype = np.dtype([("checksum", "<i8"), ("embedding", "<f4", (embed_dim,)), ("crc", "<u4")])
        self._writer_path = directory / f"{uuid.uuid4().hex}.log"

    def append_embeddings(self, checksums: Sequence[int] | np.ndarray, embeddings: np.ndarray) -> None:
        """Append `embeddings` [N, D] under their images' `checksums`."""
        entries = np.empty(len(checksums), self.dtype)
        entries["checksum"] = checksums
        entries["embedding"] = embeddings
        entries["crc"] = _compute_crcs(entries)
        with self._writer_path.open("ab") as file:
            file.write(entries.tobytes())


class EmbeddingLogReader:
    """Random access to the intact entries that `log` has now. It takes 40 bytes of memory for each."""

    def __init__(self, log: EmbeddingLog) -> None:
        self._log = log
        self._paths = sorted(log.directory.glob("*.log"))
        entry_size = log.dtype.itemsize
        chunks = [np.zeros((0, 3), np.int64)]  # the checksum, file index and byte offset of each entry
        for file_index, path in enumerate(self._paths):
            with path.open("rb") as file:
                offset = 0
                while data := file.read(READ_CHUNK_SIZE * entry_size):
                    entries = np.frombuffer(data, log.dtype, len(data) // entry_size)
                    indices = np.flatnonzero(entries["crc"] == _compute_crcs(entries))
                    file_indices = np.full(len(indices), file_index)
                    chunks.append(
                        np.stack([entries["checksum"][indices], file_indices, offset + indices * entry_size], 1)
                    )
                    offset += len(data)
        locations = np.concatenate(chunks)
        self.checksums = locations[:, 0]
        self._locations = locations[:, 1:]
        self._index = HashIndex(self.checksums)

    def read_embeddings(self, checksums: np.ndarray) -> np.ndarray:
        """Return the embeddings [N, D] of `checksums`."""
        indices = self._index.find_first_indices(checksums) if len(self.checksums) else np.array([-1])
        if (indices < 0).any():
            raise UserError(f"Some embeddings in {self._log.directory} were lost. Repeat the command, or every job.")
        locations = self._locations[indices]
        entries = []
        # Not memory-mapped, since every page that was read would count as this process's memory.
        with ExitStack() as stack:
            files = {
                file_index: stack.enter_context(self._paths[file_index].open("rb", buffering=0))
                for file_index in set(locations[:, 0].tolist())
            }
            for file_index, offset in locations.tolist():
                files[file_index].seek(offset)
                entries.append(files[file_index].read(self._log.dtype.itemsize))
        return np.frombuffer(b"".join(entries), self._log.dtype)["embedding"]


def _compute_crcs(entries: np.ndarray) -> np.ndarray:
    payloads = entries.view(np.uint8).reshape(len(entries), entries.itemsize)[:, :-CRC_BYTES]
    return np.fromiter((zlib.crc32(payload.data) for payload in payloads), np.uint32, len(entries))
