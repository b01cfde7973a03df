"""Zarr arrays of one uncompressed chunk each: appended to while a part is written, and memory-mapped to read.

`NAME_crc` holds a CRC32 for each row of `NAME`. An array of byte strings also has `NAME_spans`.
"""

import ctypes
import json
import mmap
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32  # the same values as zlib's, several times faster

from loopclip.bank.store.manifest import REPAIR_HINT
from loopclip.runtime.errors import CorruptDataError

ZARR_DIRECTORY = "features.zarr"
MAX_RANDOM_ACCESS_ROW_BYTES = 128 * 1024  # for longer rows, the kernel's readahead wastes little
_LIBC = ctypes.CDLL(None) if os.name == "posix" else None


def compute_row_crcs(rows: Iterable[Any], positions: np.ndarray) -> list[int]:
    """Return the CRC32 of each of `rows`, whose indices in their array are `positions`."""
    # Seeded by position, so that neither a moved row nor an empty one with a zeroed checksum passes.
    return list(map(crc32, rows, (positions + 1).tolist()))


def get_chunk_path(array_directory: Path, ndim: int) -> Path:
    return array_directory / ("c" + ".0" * ndim)


def open_zarr_group(directory: Path) -> Any:
    import zarr  # slow to import, and readers do not need it

    return zarr.open_group(directory, mode="a", zarr_format=3)


@dataclass
class _ArrayState:
    dtype: np.dtype
    row_shape: tuple[int, ...]
    row_count: int = 0


@dataclass
class ArrayWriter:
    """Appends rows to the arrays of the Zarr group `group` in `bank_directory`, without buffering them."""

    bank_directory: Path
    group: str
    is_new_group: bool = True  # False adds arrays to the group of an earlier part
    _arrays: dict[str, _ArrayState] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.is_new_group:
            shutil.rmtree(
                self.bank_directory / ZARR_DIRECTORY / self.group, ignore_errors=True
            )  # from an interrupted run

    def append(self, name: str, rows: np.ndarray) -> None:
        """Append `rows` and their checksums to the array `name`."""
        rows = np.ascontiguousarray(rows)
        crcs = compute_row_crcs(rows, self._get_row_count(name) + np.arange(len(rows)))
        self.append_unchecked(name, rows)
        self.append_unchecked(f"{name}_crc", np.array(crcs, np.uint32))

    def append_bytes(self, name: str, items: list[bytes]) -> None:
        """Append the byte strings `items`, with their spans and checksums, to the array `name`."""
        lengths = np.array([len(item) for item in items], np.int64)
        ends = self._get_row_count(name) + lengths.cumsum()
        crcs = compute_row_crcs(items, self._get_row_count(f"{name}_crc") + np.arange(len(items)))
        self.append_unchecked(name, np.frombuffer(b"".join(items), np.uint8))
        self.append_unchecked(f"{name}_spans", np.stack([ends - lengths, ends], 1))
        self.append_unchecked(f"{name}_crc", np.array(crcs, np.uint32))

    def append_unchecked(self, name: str, rows: np.ndarray) -> None:
        """Append `rows` without row checksums to the array `name`, which must then be verified as a file."""
        if len(rows) == 0:
            return
        array_directory = self.bank_directory / ZARR_DIRECTORY / self.group / name
        if name not in self._arrays:
            shutil.rmtree(array_directory, ignore_errors=True)
            array_directory.mkdir(parents=True)
            self._arrays[name] = _ArrayState(rows.dtype, rows.shape[1:])
        with get_chunk_path(array_directory, rows.ndim).open("ab") as file:
            file.write(np.ascontiguousarray(rows).data)
        self._arrays[name].row_count += len(rows)

    def read(self, name: str) -> np.ndarray:
        """Return the rows appended to the array `name` so far."""
        array = self._arrays[name]
        path = get_chunk_path(self.bank_directory / ZARR_DIRECTORY / self.group / name, 1 + len(array.row_shape))
        return np.fromfile(path, array.dtype).reshape(array.row_count, *array.row_shape)

    def close(self) -> list[Path]:
        """Write the Zarr metadata, now that the shapes are known, and return the paths of all written files."""
        zarr_directory = self.bank_directory / ZARR_DIRECTORY
        group_files = [zarr_directory / self.group / "zarr.json"] if self.is_new_group else []
        group = open_zarr_group(zarr_directory / self.group)
        metadata_paths: dict[tuple[np.dtype, tuple[int, ...]], Path] = {}
        for name, array in self._arrays.items():
            shape = (array.row_count, *array.row_shape)
            metadata_path = zarr_directory / self.group / name / "zarr.json"
            # The arrays of all views have equal metadata, and copying it is far faster than `create_array`.
            first_path = metadata_paths.setdefault((array.dtype, shape), metadata_path)
            if first_path != metadata_path:
                shutil.copyfile(first_path, metadata_path)
                continue
            group.create_array(
                name,
                shape=shape,
                chunks=shape,
                dtype=array.dtype,
                compressors=None,
                fill_value=np.nan if array.dtype.kind == "f" else 0,
                chunk_key_encoding={"name": "default", "separator": "."},
            )
        return [
            *group_files,
            *(file for name in self._arrays for file in (zarr_directory / self.group / name).iterdir()),
        ]

    def _get_row_count(self, name: str) -> int:
        return self._arrays[name].row_count if name in self._arrays else 0


def memory_map_array(directory: Path) -> np.ndarray:
    """Memory-map the Zarr array in `directory`, read-only and without checking its rows."""
    try:
        metadata = json.loads((directory / "zarr.json").read_bytes())
        # Arrow's mappings outlive their file descriptor, so a large bank does not run out of them.
        with pa.memory_map(str(get_chunk_path(directory, len(metadata["shape"])))) as file:
            return np.frombuffer(file.read_buffer(), metadata["data_type"]).reshape(metadata["shape"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CorruptDataError(f"{directory} cannot be read ({error}). {REPAIR_HINT}") from error


def _call_madvise(address: int, length: int, advice: int) -> None:
    """Call madvise(2) on `length` bytes at `address`. Python's mmap would hold a file descriptor per mapping."""
    assert _LIBC is not None
    page_offset = address % mmap.PAGESIZE
    _LIBC.madvise(ctypes.c_void_p(address - page_offset), ctypes.c_size_t(length + page_offset), advice)


class ChecksummedArray:
    """The memory-mapped array in `directory`. Every row is verified against its CRC as it is read."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.values = memory_map_array(directory)
        self.crcs = memory_map_array(directory.with_name(f"{directory.name}_crc"))
        spans_directory = directory.with_name(f"{directory.name}_spans")
        self.spans = memory_map_array(spans_directory) if self.values.ndim == 1 else None
        self._row_bytes = self.values.nbytes // max(len(self.crcs), 1)
        # Rows are read in random order, so the pages that readahead would load are never used.
        self._is_readahead_disabled = _LIBC is not None and self._row_bytes <= MAX_RANDOM_ACCESS_ROW_BYTES
        if self._is_readahead_disabled:
            _call_madvise(self.values.ctypes.data, self.values.nbytes, mmap.MADV_RANDOM)

    def read_rows(self, positions: np.ndarray) -> np.ndarray:
        """Return the rows at `positions`."""
        self._prefetch_ranges(positions * self._row_bytes, (positions + 1) * self._row_bytes)
        rows = self.values.take(positions, 0)
        self._verify_rows(positions, rows)
        return rows

    def read_byte_strings(self, positions: np.ndarray) -> list[bytes]:
        """Return the byte strings at `positions`."""
        assert self.spans is not None
        spans = self.spans[positions]
        self._prefetch_ranges(*spans.T)
        items = [self.values[start:end].tobytes() for start, end in spans.tolist()]
        self._verify_rows(positions, items)
        return items

    def _prefetch_ranges(self, starts: np.ndarray, ends: np.ndarray) -> None:
        """Ask the kernel to read each byte range from `starts` to `ends` in one request instead of page by page."""
        if self._is_readahead_disabled and self._row_bytes > mmap.PAGESIZE:
            address = self.values.ctypes.data
            for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
                _call_madvise(address + start, end - start, mmap.MADV_WILLNEED)

    def _verify_rows(self, positions: np.ndarray, rows: np.ndarray | list[bytes]) -> None:
        actual_crcs = compute_row_crcs(rows, positions)
        expected_crcs = self.crcs[positions].tolist()
        if actual_crcs != expected_crcs:
            position = positions[np.not_equal(actual_crcs, expected_crcs)][0]
            raise CorruptDataError(f"Row {position} of {self.directory} does not match its checksum. {REPAIR_HINT}")
