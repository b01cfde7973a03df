"""Comparing a command's inputs with a bank: which sources it has, and which of their records it has stored.

An input replaces a source only at the same location or with --replace. Image similarity is never a criterion.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from loopclip.bank.images import UnreadableImageError, compute_content_hash, read_image_bytes
from loopclip.bank.sources import Record, Source
from loopclip.bank.store.manifest import (
    HOLDOUT,
    TRAIN,
    Manifest,
    SourceEntry,
    build_label_map,
    find_first_revision,
    list_source_versions,
)
from loopclip.bank.store.reader import Bank
from loopclip.bank.store.tables import TABLE_SCHEMAS, resolve_column_names
from loopclip.bank.write.hash_index import HashIndex, hash_to_int64
from loopclip.bank.write.inputs import BankInput
from loopclip.runtime.errors import UserError


class SourceMatch(NamedTuple):
    bank_input: BankInput
    source_id: int | None = None  # the bank's source that the input is a version of
    is_stored: bool = False  # the bank has exactly this version
    is_redundant: bool = False  # it is stored, but another input or a later correction represents that source


def match_sources(
    bank: Bank, inputs: Sequence[BankInput], is_rebuild: bool = False, replaced_ids: Collection[int] = ()
) -> list[SourceMatch]:
    """Match each of `inputs` with at most one of the current sources of `bank`.

    `is_rebuild` is set by a repeat of the build command. `replaced_ids` come from --replace.
    """
    entries = bank.manifest.sources
    known_locations = {entry.location for entry in bank.sources}

    @cache
    def get_input(index: int, source_id: int) -> BankInput:
        """Return the input at `index` as a version of the source `source_id`."""
        is_unchanged = inputs[index].source.fingerprint in entries[source_id].fingerprints
        return inputs[index] if is_unchanged else retain_sample(bank, source_id, inputs[index])

    def is_identical(index: int, source_id: int) -> bool:
        if inputs[index].source.image_count != entries[source_id].count:
            return False
        return get_input(index, source_id).source.fingerprint in entries[source_id].fingerprints

    def is_at_location(index: int, source_id: int) -> bool:
        if not _has_same_subset(inputs[index], entries[source_id].split):
            return False
        return source_id in replaced_ids or entries[source_id].location == inputs[index].location

    def extends_source_without_location(index: int, source_id: int) -> bool:
        entry = entries[source_id]
        if entry.location is not None or entry.base_name != inputs[index].source.name:
            return False
        return _has_every_stored_image(bank, source_id, get_input(index, source_id).source)

    rules = (  # in order of precedence
        lambda index, source_id: is_at_location(index, source_id) and source_id in replaced_ids,
        lambda index, source_id: is_at_location(index, source_id) and is_identical(index, source_id),
        lambda index, source_id: inputs[index].location not in known_locations and is_identical(index, source_id),
        is_at_location,
        is_identical,
        extends_source_without_location,
    )
    matched_ids: dict[int, int] = {}  # by input index
    for rule in rules:
        for index, bank_input in enumerate(inputs):
            for source_id in bank.source_ids:
                is_unmatched = index not in matched_ids and source_id not in matched_ids.values()
                if is_unmatched and _has_same_role(bank_input, entries[source_id].split) and rule(index, source_id):
                    matched_ids[index] = source_id

    matches = []
    split_names = {*bank.revision.splits, *(bank_input.split for bank_input in inputs if bank_input.subset is None)}
    for index, bank_input in enumerate(inputs):
        if index in matched_ids:
            source_id = matched_ids[index]
            bank_input = get_input(index, source_id)._replace(split=entries[source_id].split)
            match = SourceMatch(bank_input, source_id, is_stored=is_identical(index, source_id))
            if not match.is_stored and entries[source_id].location is None and not replaced_ids:
                _require_same_annotations(bank, source_id, bank_input.source)
        else:
            redundant_match = _match_redundant_input(bank, bank_input, is_rebuild)
            match = redundant_match or SourceMatch(_assign_split(bank, bank_input, split_names))
        matches.append(match)
    return matches


def get_initial_source_ids(bank: Bank) -> list[int]:
    """Return the IDs of the current versions of the sources that `bank` was built from."""
    return [source_id for source_id in bank.source_ids if find_first_revision(bank.manifest, source_id) == 1]


def find_replaced_sources(bank: Bank, name: str) -> list[int]:
    """Return the ID of the source or evaluation set `name`, then the IDs of its data set's other splits."""
    entries = bank.manifest.sources

    def had_name(source_id: int) -> bool:
        return any(entries[version_id].name == name for version_id in list_source_versions(bank.manifest, source_id))

    candidate_ids = [source_id for source_id in bank.source_ids if entries[source_id].split == name != TRAIN]
    candidate_ids += [source_id for source_id in bank.source_ids if entries[source_id].name == name]
    # A replacement can rename the source, and its command must still be repeatable.
    candidate_ids += filter(had_name, bank.source_ids)
    if not candidate_ids:
        names = ", ".join(entry.name for entry in bank.sources) or "none"
        raise UserError(f"--replace {name}: {bank.name} has no such source. Its sources are: {names}.")
    named_entry = entries[candidate_ids[0]]

    def is_other_split(source_id: int) -> bool:
        entry = entries[source_id]
        if named_entry.split != TRAIN or entry.split == TRAIN or entry.location != named_entry.location:
            return False
        return entry.name.partition("/")[0] == named_entry.name.partition("/")[0] or entry.location is not None

    return [candidate_ids[0], *filter(is_other_split, bank.source_ids)]


def record_locations(manifest: Manifest, matches: Sequence[SourceMatch]) -> Manifest:
    """Return `manifest` with the current location and options of each unchanged source in `matches`."""
    entries = list(manifest.sources)
    for match in matches:
        if match.source_id is not None and match.is_stored and not match.is_redundant:
            changes = {"location": match.bank_input.location, "options": match.bank_input.options}
            entries[match.source_id] = entries[match.source_id].model_copy(update=changes)
    return manifest.model_copy(update={"sources": tuple(entries)})


def retain_sample(bank: Bank, source_id: int, bank_input: BankInput) -> BankInput:
    """Draw the --limit sample of `bank_input` again, starting with the keys that the source `source_id` has stored."""
    if bank_input.draw_sample is None:
        return bank_input
    stored_source = StoredSource(bank, source_id)
    source = bank_input.draw_sample(lambda record: stored_source.find_row(record.key) is not None)
    return bank_input._replace(source=source)


def _has_same_role(bank_input: BankInput, split: str) -> bool:
    """The name of a data set's own test split changes with its directory's name, so it need not equal `split`."""
    return split != TRAIN if bank_input.subset else split == bank_input.split


def _has_same_subset(bank_input: BankInput, split: str) -> bool:
    """One location can have both a validation and a test split."""
    return bank_input.subset is None or split.rstrip("+").endswith(f"-{bank_input.subset}")


def _match_redundant_input(bank: Bank, bank_input: BankInput, is_rebuild: bool) -> SourceMatch | None:
    for source_id in bank.source_ids:
        version_ids = list_source_versions(bank.manifest, source_id)
        latest_entry, *older_entries = (bank.manifest.sources[version_id] for version_id in version_ids)
        candidates = [latest_entry]
        if is_rebuild:  # it must not undo a correction that `bank add` read from another location
            candidates += [entry for entry in older_entries if entry.location in (None, bank_input.location)]
        for entry in candidates:
            if _has_same_role(bank_input, entry.split) and bank_input.source.fingerprint in entry.fingerprints:
                return SourceMatch(bank_input, source_id, is_stored=True, is_redundant=True)
    return None


def _assign_split(bank: Bank, bank_input: BankInput, split_names: set[str]) -> BankInput:
    """Give the new `bank_input` a split name that no other evaluation set has, and add it to `split_names`."""
    split = bank_input.split
    if bank_input.subset is None:
        if split != TRAIN and split in bank.revision.splits:
            raise UserError(
                f"{bank.name} has other images under the name {split}. Use a new name or, to replace them, "
                f"run `bank add --eval {split}=SRC --replace {split}`."
            )
        return bank_input
    while split in split_names:
        split += "+"
    split_names.add(split)
    return bank_input._replace(split=split)


def _has_every_stored_image(bank: Bank, source_id: int, source: Source) -> bool:
    """Whether `source` has the key and pixels of each row of `source_id`, so that a replacement removes no image."""
    stored_source = StoredSource(bank, source_id)
    if source.image_count < len(stored_source.rows):
        return False
    matched_count = 0
    for record in source.iterate_records():
        row = stored_source.find_row(record.key)
        if row is None:
            continue
        rows = np.array([row])
        try:
            encoded_image = read_image_bytes(record.image)
            if [encoded_image] != bank.read_encoded_images(rows):
                image, _ = bank.decode_for_hash(encoded_image)
                if compute_content_hash(image) != bank.read_content_hashes(rows)[0]:
                    return False
        except UnreadableImageError:
            return False
        matched_count += 1
    return matched_count == len(stored_source.rows)


def _require_same_annotations(bank: Bank, source_id: int, source: Source) -> None:
    """Refuse a `source` that lacks stored class names or captions: formats 1 and 2 cannot restore an omitted option."""
    entry = bank.manifest.sources[source_id]
    if set(entry.classes) - set(source.classes) or (bank.count_captions(source_id) and not source.caption_count):
        raise UserError(
            f"This would remove class names or captions from {entry.name}, and {bank.name} does not record how that "
            "source was read. Repeat the options that it was added with, such as --class-names, or run "
            f"`bank add --replace {entry.name}` with this source."
        )


class StoredSource:
    """The rows of the source `source_id` of `bank`, indexed by their keys within the source."""

    def __init__(self, bank: Bank, source_id: int) -> None:
        self.rows = bank.get_source_rows(source_id)
        self._bank = bank
        self._entry = bank.manifest.sources[source_id]
        self._label_maps: dict[int, np.ndarray] = {}  # by the ID of the version that stored a row
        version_ids = list_source_versions(bank.manifest, source_id)
        key_prefix = f"{self._entry.name}/"
        hash_chunks = [np.zeros((0, 2), np.int64)]
        for part in bank.parts:
            if part.source not in version_ids or not part.rows:
                continue
            offsets = bank.filter_rows_in_part(part, self.rows) - bank.get_first_row(part)
            table = pq.ParquetFile(bank.require_valid_files(f"records/{part.name}.")[0]).read().take(offsets)
            columns = [name for name in table.column_names if name not in TABLE_SCHEMAS["records"]]
            hash_pairs = [
                (_hash_value(row["key"].removeprefix(key_prefix)), _hash_columns({name: row[name] for name in columns}))
                for row in table.select(["key", *columns]).to_pylist()
            ]
            hash_chunks.append(np.array(hash_pairs, np.int64).reshape(-1, 2))
        key_hashes, self._column_hashes = np.concatenate(hash_chunks).T
        self._key_index = HashIndex(key_hashes)

    def find_row(self, key: str) -> int | None:
        indices = self._key_index.find_indices(_hash_value(key))
        return int(self.rows[indices[0]]) if len(indices) else None

    def has_same_metadata(self, row: int, record: Record, new_entry: SourceEntry) -> bool:
        """Whether `row` has the key, label, captions and columns that `record` would get in the version `new_entry`."""
        if (new_entry.name, new_entry.split) != (self._entry.name, self._entry.split):
            return False
        stored_names = resolve_column_names(record.columns)
        column_hash = _hash_columns({stored_names[name]: value for name, value in record.columns.items()})
        if column_hash != self._column_hashes[self.rows.searchsorted(row)]:
            return False
        version_id, label = self._bank.read_stored_label(row)
        if version_id not in self._label_maps:
            stored_classes = self._bank.manifest.sources[version_id].classes
            self._label_maps[version_id] = build_label_map(stored_classes, new_entry.classes)
        if record.label is None and label >= 0:
            return False
        if record.label is not None and record.label != self._label_maps[version_id][label]:
            return False
        caption_indices, _ = self._bank.read_metadata(np.array([row])).list_captions()
        return tuple(self._bank.read_caption_texts(caption_indices)) == record.captions


class StoredImages:
    """The rows of all parts of `bank`, indexed by content hash, so that their features need not be computed again."""

    def __init__(self, bank: Bank) -> None:
        self.bank = bank
        row_count = sum(part.rows for part in bank.sample_parts)
        self.content_index = HashIndex(bank.read_content_hashes(np.arange(row_count)))

    def find_row(self, content_hash: int, encoded_image: bytes) -> int | None:
        """Return a row that stores exactly `encoded_image`. One image can be stored at full size and downscaled."""
        rows = self.content_index.find_indices(content_hash).tolist()
        return next((row for row in rows if self.bank.read_encoded_images(np.array([row])) == [encoded_image]), None)

    def read_features(self, row: int, view_indices: range, layer_view_count: int) -> list[dict[str, np.ndarray]]:
        """Return the features, by kind, of those `view_indices` that `row` has."""
        rows = np.array([row])
        features = []
        for view_index in view_indices:
            if not self.bank.has_array_for_rows(f"view{view_index}_pooled", rows)[0]:
                break
            kinds = ("pooled", "layers") if view_index < layer_view_count else ("pooled",)
            features.append({kind: self.bank.read_features(kind, rows, view_index)[0] for kind in kinds})
        return features

    def read_captions(self, row: int) -> dict[str, np.ndarray]:
        """Return the features of the captions of `row`, by text."""
        caption_indices, _ = self.bank.read_metadata(np.array([row])).list_captions()
        if not len(caption_indices) or not self.bank.teacher.has_text:
            return {}
        texts = self.bank.read_caption_texts(caption_indices)
        return dict(zip(texts, self.bank.read_caption_features(caption_indices), strict=True))


class CommittedImages(StoredImages):
    """Every image that `bank` has committed, retired ones included, and which of them were ever held out."""

    def __init__(self, bank: Bank) -> None:
        super().__init__(bank)
        current_rows = bank.get_split_rows(HOLDOUT)  # `samples` lists a redrawn hold-out as training images
        self.holdout_rows = set[int](current_rows.tolist())
        self.holdout_content_hashes = set[int](bank.read_content_hashes(current_rows).tolist())
        for path in bank.require_valid_files("samples/"):
            filters = [("split", "=", HOLDOUT)]
            table = pq.read_table(path, columns=["row", "content_hash"], filters=filters, partitioning=None)
            self.holdout_rows.update(table["row"].to_pylist())
            self.holdout_content_hashes.update(table["content_hash"].to_pylist())


def _hash_value(value: object) -> int:
    return hash_to_int64(ascii(value))


def _hash_columns(columns: Mapping[str, object]) -> int:
    return _hash_value(sorted((name, value) for name, value in columns.items() if value is not None))
