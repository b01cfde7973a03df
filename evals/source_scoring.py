"""Zero-shot and retrieval scores of one model on a source, with no bank and no teacher."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from loopclip.bank.images import decode_image, read_image_bytes
from loopclip.bank.sources import Record, Source
from loopclip.bank.store.reader import format_class_prompts, hash_caption
from loopclip.evals.contamination import (
    FINGERPRINT_DTYPE,
    Fingerprint,
    TrainingImageIndex,
    embed_with_fingerprints,
    make_thumbnail_loader,
)
from loopclip.evals.embedder import Embedder
from loopclip.evals.harness import Scores
from loopclip.evals.metrics import MIN_SCORED_COUNT, compute_retrieval_recall, compute_zero_shot_accuracy
from loopclip.runtime.console import Progress, log_info
from loopclip.runtime.errors import UserError


class _EmbeddedImage(NamedTuple):
    record_index: int
    label: int | None
    captions: Sequence[str]
    fingerprint: Fingerprint
    embedding: Tensor


def score_source(embedder: Embedder, source: Source, training_images: TrainingImageIndex) -> Scores:
    """Score `embedder` on the readable images of `source`, excluding `training_images` and their near duplicates."""
    images = _embed_unseen_images(embedder, source, training_images)
    scores: Scores = {"images": len(images)}
    labeled_images = [image for image in images if image.label is not None]
    if source.templates and labeled_images:
        scores |= _score_zero_shot(embedder, source, labeled_images)
    captioned_images = [image for image in images if image.captions]
    if len(captioned_images) >= MIN_SCORED_COUNT:
        scores |= _score_retrieval(embedder, captioned_images)
    if len(scores) == 1:
        raise UserError(f"{source.name} has neither named classes nor captions to score. See docs/sources.md.")
    return scores


def _embed_unseen_images(
    embedder: Embedder, source: Source, training_images: TrainingImageIndex
) -> list[_EmbeddedImage]:
    with Progress(source.name, source.image_count, "images") as progress:
        results = progress.track(embed_with_fingerprints(embedder, source.iterate_records(), _open_image))
        readable = [
            _EmbeddedImage(index, record.label, record.captions, fingerprint, embedding)
            for index, (record, fingerprint, embedding) in enumerate(results)
            if fingerprint
        ]
    fingerprints = np.array([image.fingerprint for image in readable], FINGERPRINT_DTYPE)
    record_indices = [image.record_index for image in readable]
    load_thumbnails = make_thumbnail_loader(source.iterate_records, _open_image, record_indices)
    unseen = list(compress(readable, ~training_images.contains(fingerprints, load_thumbnails)))
    if not unseen:
        raise UserError(f"Every image of {source.name} is unreadable or was trained on. Use other images.")
    if len(unseen) < source.image_count:
        log_info(
            f"{source.name}: left out {source.image_count - len(readable):,} unreadable images, "
            f"and {len(readable) - len(unseen):,} trained on or copies of those."
        )
    return unseen


def _score_zero_shot(embedder: Embedder, source: Source, images: Sequence[_EmbeddedImage]) -> Scores:
    classes = embedder.embed_classes([format_class_prompts(name, source.templates) for name in source.classes])
    labels = torch.tensor([image.label for image in images])
    return compute_zero_shot_accuracy(torch.stack([image.embedding for image in images]), classes, labels)


def _score_retrieval(embedder: Embedder, images: Sequence[_EmbeddedImage]) -> dict[str, float]:
    captions = [caption for image in images for caption in image.captions]
    return compute_retrieval_recall(
        images=torch.stack([image.embedding for image in images]),
        texts=embedder.embed_texts(captions),
        caption_to_image=torch.tensor([index for index, image in enumerate(images) for _ in image.captions]),
        content_hashes=torch.tensor([image.fingerprint[0] for image in images]),
        caption_hashes=torch.tensor([hash_caption(caption) for caption in captions]),
    )


def _open_image(record: Record) -> Image.Image:
    return decode_image(read_image_bytes(record.image))
