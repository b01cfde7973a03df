"""Resolving --data, --eval and --limit to the sources of a bank. This module does not import torch."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress, product
from typing import NamedTuple

import numpy as np

from loopclip.bank.sources import Record, Source, SourceOptions, add_content_fingerprint
from loopclip.bank.sources.filesystem import to_absolute_path
from loopclip.bank.sources.records import ScanContext
from loopclip.bank.store.manifest import HOLDOUT, TRAIN, SourceEntry, StoredSourceOptions
from loopclip.bank.write.source_options import (
    drop_missing_image_directory,
    format_flags,
    get_omitted_options,
    hash_location,
    scan_with_stored_options,
)
from loopclip.runtime.console import log_info
from loopclip.runtime.errors import UserError
from loopclip.runtime.seeding import derive_seed, hash_json
from loopclip.runtime.workspace import PathLike, slugify, validate_name

DEFAULT_DATA = "imagenette"
MAX_VIEW_COUNT = 256

SourceSpecs = PathLike | Sequence[PathLike]
EvalSpecs = Mapping[str, PathLike]  # by evaluation set name


class BankInput(NamedTuple):
    """A source that a command supplies, and the split that it is for."""

    source: Source
    split: str
    location: str = ""  # hash of its path or URL
    options: StoredSourceOptions = StoredSourceOptions()
    subset: str | None = None  # "val" or "test" for a split of --data that became an evaluation set
    # With --limit: draws the sample again, starting with the records for which its argument is true.
    draw_sample: Callable[[Callable[[Record], bool]], Source] | None = None

    def to_source_entry(self, existing_entries: Sequence[SourceEntry]) -> SourceEntry:
        """Return the manifest entry, named so that its keys cannot collide with those of `existing_entries`."""
        name = self.source.name
        copy_number = 1
        while any(_may_share_keys(name, entry.name) for entry in existing_entries):
            copy_number += 1
            name = f"{copy_number}~{self.source.name}"
        return SourceEntry(
            name=name,
            split=self.split,
            count=self.source.image_count,
            fingerprint=self.source.fingerprint,
            classes=self.source.classes,
            templates=self.source.templates,
            location=self.location,
            options=self.options,
        )


def _may_share_keys(name: str, other_name: str) -> bool:
    return f"{name}/".startswith(f"{other_name}/") or other_name.startswith(f"{name}/")


def open_inputs(
    data: SourceSpecs,
    evals: EvalSpecs,
    limit: int | None,
    options: SourceOptions,
    known_entries: Sequence[SourceEntry] = (),
) -> list[BankInput]:
    """Scan and fingerprint the sources of `data`, with at most `limit` images each, and then those of `evals`.

    A source among the bank's `known_entries` is read with its stored options wherever `options` has none.
    """

    def sample_and_fingerprint(bank_input: BankInput) -> BankInput:
        if bank_input.split != TRAIN or not limit or limit >= bank_input.source.image_count:
            return bank_input._replace(source=add_content_fingerprint(bank_input.source))
        draw_sample = partial(_draw_sample, bank_input.source, limit)
        return bank_input._replace(source=draw_sample(None), draw_sample=draw_sample)

    check_limit(limit)
    return scan_inputs(data, evals, options, sample_and_fingerprint, known_entries)


def list_specs(data: SourceSpecs) -> list[str]:
    return [str(data)] if isinstance(data, str | os.PathLike) else [str(spec) for spec in data]


def check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise UserError(f"--limit is {limit}. Give at least 1, or leave it out.")


def check_view_count(view_count: int) -> None:
    if not 1 <= view_count <= MAX_VIEW_COUNT:
        raise UserError(f"--views is {view_count}. Give 1 to {MAX_VIEW_COUNT}.")


def scan_inputs(
    data: SourceSpecs,
    evals: EvalSpecs,
    options: SourceOptions,
    prepare_input: Callable[[BankInput], BankInput],
    known_entries: Sequence[SourceEntry] = (),
) -> list[BankInput]:
    """Return the training inputs, then the evaluation inputs, which include the other splits of a data set in `data`.

    `prepare_input` is applied to each, and receives its source without content hashes.
    """

    def scan_spec(spec: str, split: str) -> tuple[dict[str, Source], StoredSourceOptions]:
        entries = [entry for entry in known_entries if entry.split == split]
        stored_options = _find_stored_options(spec, entries, options, prepare_input)
        omitted_options = get_omitted_options(stored_options, options)
        if omitted_options:
            flags = format_flags(list(omitted_options))
            log_info(f"{to_absolute_path(spec).name} is read with the {flags} that the bank recorded.")
        return scan_with_stored_options(spec, options, stored_options)

    training_inputs = []
    eval_inputs = {}
    for name, eval_spec in evals.items():
        if validate_name(name, "an evaluation set").lower() in (TRAIN, HOLDOUT):
            raise UserError(f"Every bank has a split named {name}. Give this evaluation set another name.")
        splits, used_options = scan_spec(str(eval_spec), name)
        location = hash_location(str(eval_spec))
        eval_inputs[name] = prepare_input(BankInput(select_evaluation_split(splits), name, location, used_options))
    for spec in list_specs(data):
        splits, used_options = scan_spec(spec, TRAIN)
        if not splits.keys() & {"", TRAIN}:
            raise UserError(
                f"{spec} has only {' and '.join(splits)} images. To score on them, pass it as --eval NAME={spec}. To "
                "train on them, pass that split's own directory or file as --data, with --split-column none."
            )
        location = hash_location(spec)
        for subset, source in splits.items():
            if subset in ("", TRAIN):
                training_inputs.append(prepare_input(BankInput(source, TRAIN, location, used_options)))
                continue
            name = f"{slugify(source.name.partition('/')[0])}-{subset}"
            while name in eval_inputs:
                name += "+"
            bank_input = prepare_input(BankInput(source, name, location, used_options, subset))
            if all(bank_input.source.fingerprint != other.source.fingerprint for other in eval_inputs.values()):
                eval_inputs[name] = bank_input
                log_info(f"{source.name} is not trained on: it becomes the evaluation set {name}.")
    return [*training_inputs, *eval_inputs.values()]


class _SilentScanContext(ScanContext):
    """For a trial scan, whose messages would describe options that may not apply."""

    def log_once(self, message: str) -> None: ...

    def report_unused(self, message: str) -> None: ...


def _find_stored_options(
    spec: str, entries: Sequence[SourceEntry], options: SourceOptions, prepare_input: Callable[[BankInput], BankInput]
) -> StoredSourceOptions:
    """Return the options of the one of `entries` that is at the location of `spec`, or was moved there unchanged."""
    for entry in entries:
        if entry.location == hash_location(spec):
            return entry.options
    for stored_options in dict.fromkeys(entry.options for entry in entries):
        if not get_omitted_options(stored_options, options):
            continue
        candidates = [entry for entry in entries if entry.options == stored_options]
        stored_options = drop_missing_image_directory(stored_options)
        with suppress(UserError):  # the options do not fit this source
            splits, _ = scan_with_stored_options(spec, _SilentScanContext.from_options(options), stored_options)
            for entry, source in product(candidates, splits.values()):
                if source.classes != entry.classes or source.image_count < entry.count:
                    continue
                if prepare_input(BankInput(source, entry.split)).source.fingerprint in entry.fingerprints:
                    return stored_options
    return StoredSourceOptions()


def select_evaluation_split(splits: Mapping[str, Source]) -> Source:
    """Return the test split of `splits`, unless only the validation split has labels or captions."""
    test_source = splits.get("test")
    validation_source = splits.get("val")
    if test_source and validation_source and not test_source.classes:
        has_only_captions = validation_source.caption_count and not test_source.caption_count
        if validation_source.classes or has_only_captions:
            return validation_source
    return next(splits[split] for split in ("test", "val", "", TRAIN) if split in splits)


def _draw_sample(source: Source, limit: int, is_preferred: Callable[[Record], bool] | None) -> Source:
    """Return a fingerprinted, seeded sample of `limit` records, starting with those for which `is_preferred` is true.

    It is stratified by class, and every class has one image before any has two.
    """
    order = np.random.default_rng(derive_seed(0, "limit")).permutation(source.image_count)
    if source.classes:
        labels = np.fromiter(
            (-1 if record.label is None else record.label for record in source.iterate_records()), np.int64
        )
        labels = labels[order]
        class_order = np.argsort(labels, kind="stable")
        _, class_starts, class_sizes = np.unique(labels[class_order], return_index=True, return_counts=True)
        indices_in_class = np.arange(source.image_count) - class_starts.repeat(class_sizes)
        class_quantiles = np.empty(source.image_count)
        class_quantiles[class_order] = indices_in_class / class_sizes.repeat(class_sizes)
        order = order[np.argsort(class_quantiles, kind="stable")]
    fingerprint = hash_json(source.fingerprint, limit)
    if is_preferred:
        preferred_mask = np.fromiter(map(is_preferred, source.iterate_records()), bool)
        default_indices = np.sort(order[:limit])
        order = order[np.argsort(~preferred_mask[order], kind="stable")]
        indices = np.sort(order[:limit])
        if not np.array_equal(indices, default_indices):
            fingerprint = hash_json(fingerprint, indices.tolist())
    sample_mask = np.zeros(source.image_count, bool)
    sample_mask[order[:limit]] = True

    def iterate_records(start: int = 0) -> Iterator[Record]:
        first_index = int(np.flatnonzero(sample_mask)[start])
        return compress(source.iterate_records(first_index), sample_mask[first_index:])

    sample = dataclasses.replace(source, image_count=limit, iterate_records=iterate_records, fingerprint=fingerprint)
    return add_content_fingerprint(sample)
