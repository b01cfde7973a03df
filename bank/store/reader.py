"""The bank reader: images, features, captions and texts of one revision.

A row is a sample's index in the bank, from 0. Captions and the texts of --texts are indexed separately.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from loopclip.bank.images import decode_image, decode_reduced
from loopclip.bank.store.arrays import ZARR_DIRECTORY, ChecksummedArray
from loopclip.bank.store.manifest import (
    HOLDOUT,
    TRAIN,
    Manifest,
    Part,
    build_label_map,
    find_bank_directory,
    list_source_versions,
)
from loopclip.bank.store.revision_index import RevisionIndex
from loopclip.runtime.console import log_info
from loopclip.runtime.seeding import sample_rows
from loopclip.runtime.workspace import PathLike, Workspace

MAX_MAPPED_ARRAYS = 8192  # up to three mappings each, within Linux's default limit of 65,530


class SampleMetadata(NamedTuple):
    """The metadata of N rows. Each field is int64 [N]."""

    content_hash: np.ndarray  # hash of the decoded pixels
    label: np.ndarray  # index into the source's classes, or -1
    first_caption: np.ndarray  # a bank-wide caption index
    caption_count: np.ndarray

    def list_captions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the bank-wide index of every caption of these rows, and for each the index of its row among them."""
        caption_to_image = np.arange(len(self.caption_count)).repeat(self.caption_count)
        caption_offsets = self.caption_count.cumsum() - self.caption_count
        return (self.first_caption - caption_offsets)[caption_to_image] + np.arange(
            len(caption_to_image)
        ), caption_to_image


class SplitClasses(NamedTuple):
    """The labels of a split, with each class's prompts and prompt embedding."""

    labels: np.ndarray  # for each image of the split, an index into `prompts`, or -1
    prompts: list[list[str]]  # for each class; empty lists if the classes have no names
    features: np.ndarray | None  # [classes, D], the teacher's prompt ensembles


def hash_caption(text: str) -> int:
    """Return a 64-bit hash of `text` that ignores letter case and whitespace differences."""
    normalized = " ".join(text.casefold().split()).encode()
    return int.from_bytes(hashlib.blake2b(normalized, digest_size=8).digest(), signed=True)


def format_class_prompts(name: str, templates: Sequence[str]) -> list[str]:
    """Substitute the class `name` for `{c}` in each of `templates`."""
    return [template.replace("{c}", name) for template in templates]


class Bank(RevisionIndex):
    """One revision of a bank, open for reading."""

    def __init__(self, root: Path, revision: int | None = None, manifest: Manifest | None = None) -> None:
        super().__init__(root, revision, manifest)
        self._mapped_arrays: dict[tuple[str, str], ChecksummedArray] = {}

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_mapped": {}}  # a loader process creates its own mappings

    def read_metadata(self, rows: np.ndarray) -> SampleMetadata:
        """Return the metadata of `rows`, with labels among the classes of each source's current version."""
        content_hashes, labels, first_captions, caption_counts = self._read_rows("index", rows, self._row_starts).T
        part_indices = self._get_part_indices(rows)
        if self._label_maps:
            for part_index, indices in _group_indices(part_indices):
                label_map = self._label_maps.get(self._part_source_ids[part_index])
                if label_map is not None:
                    labels[indices] = label_map[labels[indices]]
        first_captions = first_captions + self._caption_starts[part_indices]
        return SampleMetadata(content_hashes, labels, first_captions, caption_counts)

    def read_stored_label(self, row: int) -> tuple[int, int]:
        """Return the ID of the source version that stored `row`, and the row's label among that version's classes."""
        rows = np.array([row])
        source_id = self._part_source_ids[self._get_part_indices(rows)[0]]
        label = int(self._read_rows("index", rows, self._row_starts)[0, 1])
        return source_id, label

    def read_content_hashes(self, rows: np.ndarray) -> np.ndarray:
        """Return the content hash of each of `rows`, as int64 [N]."""
        hash_chunks = [
            self.read_metadata(row_chunk).content_hash.copy() for row_chunk in split_into_chunks(rows) if len(row_chunk)
        ]
        return np.concatenate([np.zeros(0, np.int64), *hash_chunks])

    def read_features(self, kind: str, rows: np.ndarray, view_indices: np.ndarray | int = 0) -> np.ndarray:
        """Return the array `kind` for `rows` and `view_indices`, which is one index or one per row.

        `kind` is "params" [N, 8], "pooled" [N, D], "consensus" [N, D] or "layers" [N, layers, tokens, W].
        """
        if isinstance(view_indices, int):
            return self._read_rows(f"view{view_indices}_{kind}", rows, self._row_starts)
        groups = [
            (indices, self.read_features(kind, rows[indices], view_index))
            for view_index, indices in _group_indices(view_indices)
        ]
        return _scatter_groups(groups, len(rows))

    def read_encoded_images(self, rows: np.ndarray) -> list[bytes]:
        """Return the stored image file of each of `rows`."""
        return self._read_byte_strings("pixels", rows, self._row_starts)

    def read_perceptual_hashes(self, rows: np.ndarray) -> np.ndarray:
        """Return the stored perceptual hashes of `rows`, as int8 [N, 64]."""
        return self._read_rows("signature", rows, self._row_starts)

    def has_array_for_rows(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Return, for each of `rows`, whether its part has the array `name`."""
        is_stored = np.zeros(len(rows), bool)
        for part_index, indices in _group_indices(self._get_part_indices(rows)):
            is_stored[indices] = self.has_array(self.sample_parts[part_index], name)
        return is_stored

    def decode_image(self, data: bytes) -> Image.Image:
        """Decode `data` with the settings that produced this bank's teacher inputs."""
        return decode_image(data, to_srgb=self.manifest.srgb, version=self.manifest.decoder_version)

    def decode_for_hash(self, data: bytes) -> tuple[Image.Image, bool]:
        """Decode `data` as this bank does for content hashes. Returns the image and whether its size was reduced."""
        if self.manifest.hashes_reduced:
            return decode_reduced(data, self.manifest.decoder_version)
        return self.decode_image(data), False

    def read_caption_features(self, caption_indices: np.ndarray) -> np.ndarray:
        """Return the teacher's embeddings of `caption_indices`, as float16 [N, D]."""
        return self._read_rows("caption_pooled", caption_indices, self._caption_starts)

    def read_caption_texts(self, caption_indices: np.ndarray) -> list[str]:
        return [
            text.decode() for text in self._read_byte_strings("caption_text", caption_indices, self._caption_starts)
        ]

    def read_text_metadata(self) -> np.ndarray:
        """Return int64 [N, 2]: for each text of --texts, its `hash_caption` value and whether it is held out."""
        part_arrays = [self._get_array(part.name, "index").read_rows(np.arange(part.texts)) for part in self.text_parts]
        return np.concatenate([np.zeros((0, 2), np.int64), *part_arrays])

    def read_text_features(self, text_indices: np.ndarray) -> np.ndarray:
        """Return the teacher's embeddings of the --texts entries `text_indices`, as float16 [N, D]."""
        return self._read_rows("pooled", text_indices, self._text_starts, self.text_parts)

    def read_texts(self, text_indices: np.ndarray) -> list[str]:
        return [
            text.decode() for text in self._read_byte_strings("text", text_indices, self._text_starts, self.text_parts)
        ]

    def read_split_classes(self, split: str) -> SplitClasses:
        """Return the classes of `split`. In a hold-out of several sources, classes with the same name are merged."""
        rows = self.get_split_rows(split)
        source_labels = self.read_metadata(rows).label
        row_source_indices = np.array([part.source for part in self.sample_parts])[self._get_part_indices(rows)]
        source_split = TRAIN if split == HOLDOUT else split
        labeled_sources = [
            (index, source)
            for index, source in enumerate(self.sources)
            if source.split == source_split and source.classes
        ]
        # Numeric labels are not comparable across sources, so they are used only if no source has class names.
        named_sources = [(index, source) for index, source in labeled_sources if source.templates]
        labels = np.full(len(rows), -1)
        prompts: list[list[str]] = []
        features = []
        label_by_name: dict[str, int] = {}
        for source_index, source in named_sources or labeled_sources[:1]:
            new_labels = [label for label, name in enumerate(source.classes) if name not in label_by_name]
            label_map = [label_by_name.get(name, -1) for name in source.classes]
            for label in new_labels:
                label_map[label] = len(prompts)
                prompts.append(format_class_prompts(source.classes[label], source.templates))
            label_by_name |= dict(zip(source.classes, label_map, strict=True))
            is_in_source = row_source_indices == source_index
            labels[is_in_source] = np.array([*label_map, -1])[source_labels[is_in_source]]
            if named_sources and self.teacher.has_text:
                features.append(
                    self.read_prompt_features(self.source_ids[source_index], np.array(new_labels, np.int64))
                )
        return SplitClasses(labels, prompts, np.concatenate(features) if features else None)

    def read_prompt_features(self, source_id: int, labels: np.ndarray) -> np.ndarray:
        """Return the teacher's prompt embeddings for the classes `labels` of `source_id`."""
        return self._get_array(f"prompts-{source_id}", "pooled").read_rows(labels)

    @cached_property
    def _label_maps(self) -> dict[int, np.ndarray]:
        """The `build_label_map` array of each earlier source version whose classes differ, by source ID."""
        entries = self.manifest.sources
        return {
            version_id: build_label_map(entries[version_id].classes, entries[source_id].classes)
            for source_id in self.source_ids
            for version_id in list_source_versions(self.manifest, source_id)
            if entries[version_id].classes != entries[source_id].classes
        }

    def _locate_rows(
        self, name: str, rows: np.ndarray, starts: np.ndarray, parts: Sequence[Part]
    ) -> Iterator[tuple[np.ndarray, ChecksummedArray, np.ndarray]]:
        """Group `rows` by part. Yields indices into `rows`, the part's array `name`, and the positions within it.

        `starts` holds the first row of each of `parts`, which default to the sample parts.
        """
        for part_index, indices in _group_indices(np.searchsorted(starts, rows, side="right") - 1):
            part = (parts or self.sample_parts)[part_index]
            yield indices, self._get_array(part.name, name), rows[indices] - starts[part_index]

    def _read_rows(self, name: str, rows: np.ndarray, starts: np.ndarray, parts: Sequence[Part] = ()) -> np.ndarray:
        groups = [
            (indices, array.read_rows(positions))
            for indices, array, positions in self._locate_rows(name, rows, starts, parts)
        ]
        return _scatter_groups(groups, len(rows))

    def _read_byte_strings(
        self, name: str, rows: np.ndarray, starts: np.ndarray, parts: Sequence[Part] = ()
    ) -> list[bytes]:
        items = [b""] * len(rows)
        for indices, array, positions in self._locate_rows(name, rows, starts, parts):
            for index, item in zip(indices.tolist(), array.read_byte_strings(positions), strict=True):
                items[index] = item
        return items

    def _get_array(self, group: str, name: str) -> ChecksummedArray:
        array = self._mapped_arrays.get((group, name))
        if array is None:
            if len(self._mapped_arrays) >= MAX_MAPPED_ARRAYS:
                self._mapped_arrays.popitem()
            # Row checksums cover the bytes, but not the dtype and shape.
            self._raise_if_corrupt([f"{ZARR_DIRECTORY}/{group}/{name}/zarr.json"], verify_checksums=True)
            array = ChecksummedArray(self.root / ZARR_DIRECTORY / group / name)
            self._mapped_arrays[group, name] = array
        return array


def split_into_chunks(rows: np.ndarray, chunk_size: int = 8192) -> list[np.ndarray]:
    return np.split(rows, range(chunk_size, len(rows), chunk_size))


def _group_indices(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct element of `values` with the indices at which it occurs."""
    order = np.argsort(values, kind="stable")
    sorted_values = values[order]
    boundaries = [0, *(np.flatnonzero(sorted_values[1:] != sorted_values[:-1]) + 1).tolist(), len(order)]
    return ((int(sorted_values[start]), order[start:end]) for start, end in pairwise(boundaries) if start < end)


def _scatter_groups(groups: list[tuple[np.ndarray, np.ndarray]], row_count: int) -> np.ndarray:
    """Assemble an array of `row_count` rows from `groups`, which are pairs of row indices and values."""
    first_values = groups[0][1]
    output = np.empty((row_count, *first_values.shape[1:]), first_values.dtype)
    for indices, values in groups:
        output[indices] = values
    return output


def open_bank(bank: PathLike | None = None, home: PathLike | None = None, revision: int | None = None) -> Bank:
    """Open `bank`, a name in the workspace `home` or a directory, after checking that all of its files exist.

    `bank` defaults to the newest bank, and `revision` to its latest revision.
    """
    reader = Bank(find_bank_directory(Workspace(home), bank), revision)
    if bank is None:
        log_info(f"Using the newest bank, {reader.name}.")
    reader.require_valid_files(verify_checksums=False)
    return reader


@dataclass(frozen=True)
class BankTexts:
    """A selection of a bank's captions and --texts entries, with access to the teacher's embeddings."""

    bank: Bank
    text_indices: np.ndarray  # a bank-wide caption index, or ~N for entry N of --texts

    @classmethod
    def from_text_files(cls, bank: Bank, held_out: bool) -> "BankTexts":
        """Select the held-out entries of --texts if `held_out` is set, else the training entries."""
        return cls(bank, ~np.flatnonzero(bank.read_text_metadata()[:, 1] == held_out))

    @classmethod
    def from_captions(cls, bank: Bank, rows: np.ndarray) -> "BankTexts":
        """Select every caption of `rows`."""
        index_chunks = [
            bank.read_metadata(row_chunk).list_captions()[0] for row_chunk in split_into_chunks(rows) if len(row_chunk)
        ]
        return cls(bank, np.concatenate([np.zeros(0, np.int64), *index_chunks]))

    def __len__(self) -> int:
        return len(self.text_indices)

    def __getitem__(self, indices: np.ndarray) -> "BankTexts":
        return BankTexts(self.bank, self.text_indices[indices])

    def __add__(self, other: "BankTexts") -> "BankTexts":
        return BankTexts(self.bank, np.concatenate([self.text_indices, other.text_indices]))

    def sample(self, max_count: int, seed: int) -> "BankTexts":
        """Return a random subset of at most `max_count` texts, determined by `seed`."""
        return BankTexts(self.bank, sample_rows(self.text_indices, max_count, seed))

    def read_strings(self) -> list[str]:
        is_from_file = self.text_indices < 0
        file_texts = iter(self.bank.read_texts(~self.text_indices[is_from_file]))
        captions = iter(self.bank.read_caption_texts(self.text_indices[~is_from_file]))
        return [next(file_texts if from_file else captions) for from_file in is_from_file]

    def read_features(self) -> np.ndarray:
        """Return the teacher's embeddings, as float16 [N, D]."""
        is_from_file = self.text_indices < 0
        features = np.empty((len(self), self.bank.teacher.embed_dim), np.float16)
        if is_from_file.any():
            features[is_from_file] = self.bank.read_text_features(~self.text_indices[is_from_file])
        if not is_from_file.all():
            features[~is_from_file] = self.bank.read_caption_features(self.text_indices[~is_from_file])
        return features

    def read_hashes(self) -> np.ndarray:
        """Return the `hash_caption` value of each text, as int64 [N]."""
        is_from_file = self.text_indices < 0
        hashes = np.empty(len(self), np.int64)
        hashes[is_from_file] = self.bank.read_text_metadata()[~self.text_indices[is_from_file], 0]
        caption_chunks = split_into_chunks(self.text_indices[~is_from_file])
        hashes[~is_from_file] = hash_texts(
            text for chunk in caption_chunks for text in self.bank.read_caption_texts(chunk)
        )
        return hashes


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(hash_caption, texts), np.int64)
