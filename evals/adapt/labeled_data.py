"""Labeled training and test images from a source or a bank, and zero-shot predictions on them."""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from loopclip.bank.deduplication import ArrayLoader, make_thumbnails
from loopclip.bank.images import UnreadableImageError, compute_content_hash, decode_image, read_image_bytes
from loopclip.bank.perceptual_hash import compute_perceptual_hash
from loopclip.bank.sources import Source, SourceOptions, open_splits
from loopclip.bank.store.manifest import HOLDOUT, TRAIN
from loopclip.bank.store.reader import Bank, format_class_prompts, split_into_chunks
from loopclip.bank.write.inputs import select_evaluation_split
from loopclip.evals.contamination import (
    FINGERPRINT_DTYPE,
    SplitFingerprints,
    TrainingImageIndex,
    embed_with_fingerprints,
    make_thumbnail_loader,
    split_fingerprints,
)
from loopclip.evals.embedder import Embedder
from loopclip.evals.metrics import MetricWithError, estimate_mean
from loopclip.runtime.console import Progress, log_info
from loopclip.runtime.errors import UserError
from loopclip.runtime.seeding import derive_seed, hash_json
from loopclip.runtime.workspace import PathLike

DEFAULT_TEMPLATE = "a photo of a {c}."

Decoder = Callable[[bytes], Image.Image]


class Example(NamedTuple):
    """A labeled image that has not been read yet."""

    read_bytes: Callable[[], bytes]
    label: int
    content_hash: int | None = None  # supplied by a bank, whose stored image may be downscaled


class Shot(NamedTuple):
    """A labeled training image, encoded and in memory."""

    data: bytes
    label: int
    content_hash: int
    decode: Decoder = decode_image

    def load_image(self) -> Image.Image:
        return self.decode(self.data)


def compute_shot_fingerprints(shots: Sequence[Shot]) -> SplitFingerprints:
    records = [(shot.content_hash, compute_perceptual_hash(shot.load_image())) for shot in shots]
    return split_fingerprints(
        np.array(records, FINGERPRINT_DTYPE),
        lambda indices: make_thumbnails(indices, lambda index: shots[index].load_image()),
    )


@dataclass(frozen=True, kw_only=True)
class LabeledData:
    """A training split and a test split with the same classes."""

    name: str  # of the test split
    fingerprint: str
    classes: tuple[str, ...]
    templates: tuple[str, ...]
    iterate_train: Callable[[], Iterable[Example]]
    iterate_test: Callable[[], Iterable[Example]]
    test_count: int
    decode: Decoder = decode_image

    def format_prompts(self, template: str) -> list[str]:
        """Return one prompt for each class, from `template`."""
        return [format_class_prompts(name, [template])[0] for name in self.classes]

    def select_template(self) -> str:
        """Return the prompt template if there is exactly one, else DEFAULT_TEMPLATE."""
        return self.templates[0] if len(self.templates) == 1 else DEFAULT_TEMPLATE

    def sample_shots(self, shot_count: int, seed: int, only_label: int | None = None) -> list[Shot]:
        """Sample `shot_count` readable training images from each class, or from `only_label`."""
        labels = [label for label in range(len(self.classes)) if only_label in (None, label)]
        groups = self._sample_groups([[label] for label in labels], shot_count, derive_seed(seed, "shots"))
        for label, shots in zip(labels, groups, strict=True):
            if len(shots) < shot_count:
                raise UserError(
                    f"The class {self.classes[label]!r} has {len(shots):,} training images, fewer than "
                    f"--shots {shot_count}. Lower --shots."
                )
        return [shot for shots in groups for shot in shots]

    def sample_other_classes(self, max_count: int, seed: int, excluded_labels: Sequence[int]) -> list[Shot]:
        """Sample up to `max_count` readable training images in total from the classes not in `excluded_labels`."""
        labels = [label for label in range(len(self.classes)) if label not in excluded_labels]
        return self._sample_groups([labels], max_count, derive_seed(seed, "other classes"))[0]

    def _sample_groups(self, label_groups: list[list[int]], shot_count: int, seed: int) -> list[list[Shot]]:
        """Sample up to `shot_count` readable training images for each of `label_groups`, in a single pass."""
        rng = random.Random(seed)
        # Reservoir sampling: a min-heap for each group holds the shots with the highest random priority.
        heaps: list[list[tuple[float, Shot]]] = [[] for _ in label_groups]
        label_to_heap = {label: heap for labels, heap in zip(label_groups, heaps, strict=True) for label in labels}
        for read_bytes, label, content_hash in self.iterate_train():
            priority = rng.random()
            heap = label_to_heap.get(label)
            if heap is None or (len(heap) == shot_count and priority < heap[0][0]):
                continue
            try:
                data = read_bytes()
                shot = Shot(data, label, content_hash or compute_content_hash(self.decode(data)), self.decode)
            except UnreadableImageError:
                continue
            if len(heap) < shot_count:
                heapq.heappush(heap, (priority, shot))
            else:
                heapq.heapreplace(heap, (priority, shot))
        return [[shot for _, shot in sorted(heap)] for heap in heaps]


def load_source_data(data: PathLike, test: PathLike | None, options: SourceOptions) -> LabeledData:
    """Open the training split of the source `data`, and the test split of `test` (default: `data`)."""
    splits = open_splits(str(data), options)
    train_source = splits.get(TRAIN) or splits.get("")
    if train_source is None or not (test or splits.keys() & {"val", "test"}):
        raise UserError(f"--data {data} lacks a training split or a test split. Give --data TRAIN and --test TEST.")
    test_source = select_evaluation_split(open_splits(str(test), options) if test else splits)
    if len(train_source.classes) < 2 or not train_source.templates:
        raise UserError(f"{train_source.name} has no named classes. Use a directory for each class, or --class-names.")
    unknown_classes = set(test_source.classes) - set(train_source.classes)
    if unknown_classes:
        raise UserError(
            f"{test_source.name} has the class {min(unknown_classes)!r}, which {train_source.name} lacks. "
            "Use test images of the training classes only."
        )
    return LabeledData(
        name=test_source.name,
        fingerprint=hash_json(train_source.fingerprint, test_source.fingerprint),
        classes=train_source.classes,
        templates=train_source.templates,
        iterate_train=partial(_iterate_source_examples, train_source, train_source.classes),
        iterate_test=partial(_iterate_source_examples, test_source, train_source.classes),
        test_count=test_source.image_count,
    )


def _iterate_source_examples(source: Source, classes: tuple[str, ...]) -> Iterator[Example]:
    """Yield the labeled images of `source`, with their labels as indices into `classes`."""
    has_same_classes = source.classes == classes  # then names need no lookup, and may repeat as in ImageNet
    labels = [index if has_same_classes else classes.index(name) for index, name in enumerate(source.classes)]
    for record in source.iterate_records():
        if record.label is not None:
            yield Example(partial(read_image_bytes, record.image), labels[record.label])


def load_bank_data(bank: Bank) -> LabeledData:
    """Use the first training source of `bank` that has named classes.

    The test split is the last evaluation set with the same classes, or else that source's hold-out.
    """
    labeled_sources = {
        index: source for index, source in enumerate(bank.sources) if source.templates and source.classes
    }
    train_index = next((index for index, source in labeled_sources.items() if source.split == TRAIN), None)
    if train_index is None:
        raise UserError(f"The bank {bank.name} has no training images with named classes. Give --data.")
    train_source = labeled_sources[train_index]
    eval_sets = [
        (index, source.split)
        for index, source in labeled_sources.items()
        if source.split != TRAIN and source.classes == train_source.classes
    ]
    test_index, test_split = eval_sets[-1] if eval_sets else (train_index, HOLDOUT)
    test_rows = _get_source_rows(bank, test_index, test_split)
    return LabeledData(
        name=test_split,
        fingerprint=bank.content_hash,
        classes=train_source.classes,
        templates=train_source.templates,
        iterate_train=partial(_iterate_bank_examples, bank, _get_source_rows(bank, train_index, TRAIN)),
        iterate_test=partial(_iterate_bank_examples, bank, test_rows),
        test_count=len(test_rows),
        decode=bank.decode_image,
    )


def _get_source_rows(bank: Bank, source_index: int, split: str) -> np.ndarray:
    part_rows = [bank.get_part_rows(part) for part in bank.sample_parts if part.source == source_index]
    return np.intersect1d(np.concatenate(part_rows), bank.get_split_rows(split))


def _iterate_bank_examples(bank: Bank, rows: np.ndarray) -> Iterator[Example]:
    def read_bytes(row: int) -> bytes:
        return bank.read_encoded_images(np.array([row]))[0]

    if not len(rows):
        return
    for row_chunk in split_into_chunks(rows):
        metadata = bank.read_metadata(row_chunk)
        columns = zip(row_chunk.tolist(), metadata.label.tolist(), metadata.content_hash.tolist(), strict=True)
        for row, label, content_hash in columns:
            if label >= 0:
                yield Example(partial(read_bytes, row), label, content_hash)


class Predictions(NamedTuple):
    """The true and predicted labels of test images, with their fingerprints."""

    labels: Tensor
    predicted_labels: Tensor  # -1 where the logits are not finite
    fingerprints: np.ndarray
    load_thumbnails: ArrayLoader

    def exclude_seen(self, training_images: TrainingImageIndex) -> "Predictions":
        """Drop the predictions for `training_images` and their near duplicates."""
        unseen_indices = np.flatnonzero(~training_images.contains(self.fingerprints, self.load_thumbnails))
        if not len(unseen_indices):
            raise UserError("The model was trained on every test image, so a score would mislead. Use other images.")
        return Predictions(
            self.labels[unseen_indices],
            self.predicted_labels[unseen_indices],
            self.fingerprints[unseen_indices],
            lambda indices: self.load_thumbnails(unseen_indices[indices]),
        )

    def estimate_accuracy(self, mask: Tensor) -> MetricWithError:
        """Return the accuracy on the images that `mask` selects, with its standard error."""
        return estimate_mean((self.labels == self.predicted_labels)[mask])


def predict_labels(embedder: Embedder, data: LabeledData, template: str) -> Predictions:
    """Classify the readable test images of `data` with `embedder`, using one prompt `template`."""

    def open_image(example: Example) -> Image.Image:
        return data.decode(example.read_bytes())

    classes = embedder.embed_texts(data.format_prompts(template))
    results = []
    unreadable_count = 0
    with Progress("scoring", data.test_count, "images") as progress:
        embedded_examples = embed_with_fingerprints(embedder, data.iterate_test(), open_image)
        for index, (example, fingerprint, embedding) in enumerate(progress.track(embedded_examples)):
            if fingerprint is None:
                unreadable_count += 1
                continue
            logits = classes @ embedding
            predicted_label = int(logits.argmax()) if logits.isfinite().all() else -1
            results.append((example.label, predicted_label, fingerprint, index))
    if not results:
        raise UserError(f"{data.name} has no readable, labelled image. Check its files, or --images.")
    if unreadable_count:
        log_info(f"{data.name}: skipped {unreadable_count:,} unreadable images.")
    labels, predicted_labels, fingerprints, example_indices = zip(*results, strict=True)
    return Predictions(
        torch.tensor(labels),
        torch.tensor(predicted_labels),
        np.array(list(fingerprints), FINGERPRINT_DTYPE),
        make_thumbnail_loader(data.iterate_test, open_image, example_indices),
    )
