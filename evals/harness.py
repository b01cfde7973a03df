"""The evaluation harness, shared by teachers, students and third-party models: embed a set, then score the embeddings.

`EvalSet` holds a split of a bank's images. `TextEvalSet` holds texts, and scores a text tower without images.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loopclip.bank.query import connect_to_bank
from loopclip.bank.store.reader import Bank, BankTexts, hash_caption, hash_texts
from loopclip.evals.embedder import Embedder
from loopclip.evals.metrics import (
    MIN_SCORED_COUNT,
    MetricsWithErrors,
    MetricWithError,
    compute_cosine_agreement,
    compute_effective_rank,
    compute_knn_accuracy,
    compute_retrieval_recall,
    compute_zero_shot_accuracy,
    estimate_mean,
    estimate_proportions,
    to_normalized_tensor,
)
from loopclip.evals.mixed_index import compute_mixed_gaps
from loopclip.evals.neighbor_overlap import (
    MAX_GALLERY_SIZE,
    MAX_TEXT_QUERIES,
    NeighborOverlap,
    Queries,
    create_image_overlap,
    sample_indices,
    select_gallery_indices,
)
from loopclip.ledgers.schema import METRIC_NAMES
from loopclip.runtime.console import Progress
from loopclip.runtime.splits import MIN_EVAL_IMAGES

WORST_IMAGE_COUNT = 8

Scores = dict[str, float | None]


class Embeddings(NamedTuple):
    """One model's L2-normalized embeddings of an evaluation set, on the CPU."""

    images: Tensor
    captions: Tensor | None
    classes: Tensor | None
    queries: Tensor | None = None  # of the user's search texts

    def map_tensors(self, transform: Callable[[Tensor], Tensor]) -> "Embeddings":
        """Apply `transform` to each field that is not None."""
        return Embeddings(transform(self.images), *(None if texts is None else transform(texts) for texts in self[1:]))


class EvalSet:
    """The images of `split` in `bank` that `keep_mask` selects, with their labels, captions and teacher embeddings."""

    def __init__(self, bank: Bank, split: str, keep_mask: np.ndarray | slice = slice(None)) -> None:
        self.bank = bank
        self.name = split
        self.rows = bank.get_split_rows(split)[keep_mask]
        self.gallery_bank = bank  # its training images fill the gallery for image search
        self.queries: Sequence[str] = ()

        metadata = bank.read_metadata(self.rows)
        classes = bank.read_split_classes(split)
        self.content_hashes = torch.from_numpy(metadata.content_hash.copy())
        self.labels = torch.from_numpy(classes.labels[keep_mask])
        self.prompts = classes.prompts

        self.has_caption = torch.from_numpy(metadata.caption_count > 0)
        caption_indices, image_indices = metadata.list_captions()
        self.caption_to_image = torch.from_numpy(image_indices).unique(return_inverse=True)[1]  # among captioned images
        self.texts = bank.read_caption_texts(caption_indices)
        self.caption_hashes = torch.tensor([hash_caption(text) for text in self.texts])

        has_caption_features = self.texts and bank.teacher.has_text
        self.teacher = Embeddings(
            to_normalized_tensor(bank.read_features("pooled", self.rows)),
            to_normalized_tensor(bank.read_caption_features(caption_indices)) if has_caption_features else None,
            None if classes.features is None else to_normalized_tensor(classes.features),
        )

    def configure_search(self, gallery_bank: Bank, queries: Queries | None) -> None:
        """Set the bank that fills the gallery, and the user's text `queries`. Call it before scoring."""
        self.gallery_bank = gallery_bank
        if queries:
            self.queries = queries.texts
            self.teacher = self.teacher._replace(queries=queries.teacher)

    def get_sizes(self) -> dict[str, int | None]:
        """Return the sizes of the set and of its searches, as ledger columns."""
        return {
            "images": len(self.rows),
            "captions": len(self.texts),
            "classes": len(self.prompts),
            **_get_gallery_sizes(self._image_overlap),
            "text_queries": self._text_overlap.query_count if self._text_overlap else None,
            "text_neighbours": self._text_overlap.neighbor_count if self._text_overlap else None,
        }

    @property
    def query_source(self) -> str | None:
        """The field of `Embeddings` that supplies the text queries, or None if the set has no texts."""
        fields = ("queries", "captions", "classes")
        return next((field for field in fields if getattr(self.teacher, field) is not None), None)

    @property
    def has_ranking_metrics(self) -> bool:
        """Whether the set has retrieval or k-NN metrics, which depend on all its images together."""
        return bool(self.texts) or (self.teacher.classes is None and len(self.prompts) > 1)

    def embed(self, embedder: Embedder, progress: Progress | None = None, indices: Tensor | None = None) -> Embeddings:
        """Embed the set's texts, and its images at `indices` (default: all), with `embedder`."""
        rows = self.rows if indices is None else self.rows[indices.numpy()]
        images = embedder.embed_images(self.bank, rows, progress)
        if embedder.tokenizer is None:
            return self.teacher._replace(images=images)
        classes = embedder.embed_classes(self.prompts) if any(self.prompts) else None
        captions = embedder.embed_texts(self.texts) if self.texts else None
        queries = embedder.embed_texts(self.queries) if self.queries else None
        return Embeddings(images, captions, classes, queries)

    def score(self, embeddings: Embeddings) -> Scores:
        """Return the value of every metric for `embeddings`, with None for those that cannot be computed."""
        metrics = self.compute_metrics(embeddings)
        return {name: metrics.get(name, MetricWithError()).value for name in METRIC_NAMES}

    def compute_metrics(self, embeddings: Embeddings, indices: Tensor | None = None) -> MetricsWithErrors:
        """Return the metrics that can be computed from `embeddings`, with their standard errors.

        If `embeddings` has only the images at `indices`, the metrics that rank the whole set are omitted.
        """
        if not all(tensor is None or tensor.isfinite().all() for tensor in embeddings):
            return {}
        if indices is not None:
            return self._compute_per_image_metrics(embeddings, indices)
        metrics = self._compute_per_image_metrics(embeddings, torch.arange(len(self.rows)))
        return metrics | self._compute_ranking_metrics(embeddings)

    def compute_text_metrics(self, embeddings: Embeddings) -> MetricsWithErrors:
        """Score the texts in `embeddings` against the teacher's images.

        This is for a trained text tower. A frozen one would only repeat the teacher's scores.
        """
        queries = self._select_text_queries(embeddings)
        teacher_queries = self._select_text_queries(self.teacher)
        if queries is None or teacher_queries is None:
            return {}
        if queries.shape != teacher_queries.shape or not queries.isfinite().all():
            return {}
        metrics = {}
        if self._text_overlap:
            metrics["index_text_overlap"] = estimate_mean(self._text_overlap.compute_overlap(queries))
        recall = self._compute_retrieval_metrics(self.teacher.images, embeddings.captions)
        if recall:
            metrics["index_t2i_r1"] = recall["t2i_r1"]
        return metrics

    def estimate_mixed_gaps(self, embeddings: Embeddings) -> MetricsWithErrors:
        """Return the bias towards the images of `embeddings` in an index that mixes them with the teacher's."""
        images = embeddings.images
        if len(images) < MIN_EVAL_IMAGES or images.shape != self.teacher.images.shape or not images.isfinite().all():
            return {}
        item_indices = select_gallery_indices(len(images))
        query_indices = sample_indices(np.arange(len(images)), MAX_TEXT_QUERIES)
        items = (self.teacher.images[item_indices], images[item_indices])
        ids = (self.content_hashes[query_indices], self.content_hashes[item_indices])
        gaps = {"mixed_gap_image": estimate_mean(compute_mixed_gaps(images[query_indices], *items, ids))}
        texts = self._select_text_queries(embeddings)
        if texts is not None and texts.isfinite().all():
            gaps["mixed_gap_text"] = estimate_mean(compute_mixed_gaps(texts, *items))
        return gaps

    def compute_centered_agreement(self, images: Tensor, indices: Tensor | slice = slice(None)) -> Tensor | None:
        """Return the cosines of `images` with the teacher's at `indices`, after subtracting the teacher's mean."""
        teacher = self.teacher.images
        return compute_cosine_agreement(images, teacher[indices], teacher.mean(0)) if len(teacher) > 1 else None

    def _compute_per_image_metrics(self, embeddings: Embeddings, indices: Tensor) -> MetricsWithErrors:
        images = embeddings.images
        teacher_images = self.teacher.images[indices]
        labels = self.labels[indices]
        metrics = {
            "agree_cos": estimate_mean(compute_cosine_agreement(images, teacher_images)),
            "centred_cos": estimate_mean(self.compute_centered_agreement(images, indices)),
            "eff_rank": MetricWithError(compute_effective_rank(images)),
        }
        if len(self.rows) < MIN_SCORED_COUNT:
            return metrics
        if self._image_overlap and images.shape == teacher_images.shape:
            metrics["index_overlap"] = estimate_mean(self._image_overlap.compute_overlap(images, query_indices=indices))
        has_label = labels >= 0
        if len(self.prompts) > 1 and has_label.any() and embeddings.classes is not None:
            accuracy = compute_zero_shot_accuracy(images[has_label], embeddings.classes, labels[has_label])
            metrics |= estimate_proportions(accuracy, int(has_label.sum()))
        return metrics

    def _compute_ranking_metrics(self, embeddings: Embeddings) -> MetricsWithErrors:
        images = embeddings.images
        has_label = self.labels >= 0
        metrics = self._compute_retrieval_metrics(images, embeddings.captions)
        if self.teacher.classes is None and len(self.labels[has_label].unique()) > 1:
            accuracy = compute_knn_accuracy(images[has_label], self.labels[has_label], self.content_hashes[has_label])
            metrics |= estimate_proportions({"knn": accuracy}, int(has_label.sum()))
        queries = self._select_text_queries(embeddings)
        if self._text_overlap and queries is not None:
            gallery = images[select_gallery_indices(len(images))]
            metrics["text_overlap"] = estimate_mean(self._text_overlap.compute_overlap(queries, gallery))
        return metrics

    def _compute_retrieval_metrics(self, images: Tensor, captions: Tensor | None) -> MetricsWithErrors:
        image_count = int(self.has_caption.sum())
        if captions is None or image_count < MIN_SCORED_COUNT:
            return {}
        content_hashes = self.content_hashes[self.has_caption]
        recall = compute_retrieval_recall(
            images[self.has_caption], captions, self.caption_to_image, content_hashes, self.caption_hashes
        )
        return estimate_proportions(recall, image_count)

    def _select_text_queries(self, embeddings: Embeddings) -> Tensor | None:
        """Select from `embeddings` the user's queries, else distinct captions, else the classes that have an image."""
        texts = getattr(embeddings, self.query_source) if self.query_source else None
        if texts is None or self.query_source == "queries":
            return texts
        if self.query_source == "captions":
            indices = np.unique(self.caption_hashes.numpy(), return_index=True)[1]
        else:
            indices = self.labels[self.labels >= 0].unique().numpy()
        return texts[sample_indices(indices, MAX_TEXT_QUERIES)] if len(indices) else None

    @cached_property
    def _image_overlap(self) -> NeighborOverlap | None:
        return create_image_overlap(self.teacher.images, self.content_hashes, self.gallery_bank)

    @cached_property
    def _text_overlap(self) -> NeighborOverlap | None:
        queries = self._select_text_queries(self.teacher)
        images = self.teacher.images
        if queries is None or len(images) < MIN_SCORED_COUNT:
            return None
        return NeighborOverlap(queries, images[select_gallery_indices(len(images))])


class TextEvalSet:
    """`texts` with their normalized `teacher` embeddings. A sample of `gallery_texts` fills the search gallery."""

    def __init__(self, name: str, texts: Sequence[str], teacher: Tensor, gallery_texts: BankTexts) -> None:
        self.name = name
        self.texts = texts
        self.teacher = teacher
        extra_count = max(MAX_GALLERY_SIZE - len(texts), 0)
        extra_texts = gallery_texts[sample_indices(np.arange(len(gallery_texts)), extra_count).numpy()]
        query_ids = torch.from_numpy(hash_texts(texts))
        gallery = torch.cat([teacher, to_normalized_tensor(extra_texts.read_features())])
        gallery_ids = torch.cat([query_ids, torch.from_numpy(extra_texts.read_hashes())])
        is_searchable = len(gallery_ids.unique()) > 2
        self._overlap = NeighborOverlap(teacher, gallery, (query_ids, gallery_ids)) if is_searchable else None

    def get_sizes(self) -> dict[str, int | None]:
        """Return the sizes of the set and of its search, as ledger columns. The column `images` counts the texts."""
        return {"images": len(self.texts), **_get_gallery_sizes(self._overlap)}

    def compute_metrics(self, embeddings: Tensor) -> MetricsWithErrors:
        """Compare a model's `embeddings` of the texts with the teacher's."""
        if not embeddings.isfinite().all():
            return {}
        metrics = {
            "agree_cos": estimate_mean(compute_cosine_agreement(embeddings, self.teacher)),
            "eff_rank": MetricWithError(compute_effective_rank(embeddings)),
        }
        if len(self.texts) > 1:
            centered_cosines = compute_cosine_agreement(embeddings, self.teacher, self.teacher.mean(0))
            metrics["centred_cos"] = estimate_mean(centered_cosines)
        if self._overlap and len(self.texts) >= MIN_SCORED_COUNT and embeddings.shape == self.teacher.shape:
            metrics["index_overlap"] = estimate_mean(self._overlap.compute_overlap(embeddings))
        return metrics


def _get_gallery_sizes(overlap: NeighborOverlap | None) -> dict[str, int | None]:
    return {
        "index_images": len(overlap.gallery) if overlap else None,
        "index_neighbours": overlap.neighbor_count if overlap else None,
    }


def find_worst_images(eval_set: EvalSet, images: Tensor) -> dict[str, list[str] | list[float] | None]:
    """Find the images of `eval_set` whose embeddings `images` differ most from the teacher's.

    Returns their keys and centered cosines, lowest first, as ledger columns.
    """
    cosines = eval_set.compute_centered_agreement(images)
    if cosines is None or not cosines.isfinite().all():
        return {"worst_keys": None, "worst_cos": None}
    indices = cosines.argsort(stable=True)[:WORST_IMAGE_COUNT]
    rows = eval_set.rows[indices.numpy()].tolist()
    query = f"SELECT row, key FROM samples WHERE row IN ({', '.join(map(str, rows))})"
    with connect_to_bank(eval_set.bank, query) as connection:
        row_to_key = dict(connection.execute(query).fetchall())
    return {"worst_keys": [row_to_key[row] for row in rows], "worst_cos": cosines[indices].tolist()}
