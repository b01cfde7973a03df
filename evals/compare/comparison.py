"""A comparison's queries, and its table of recalls."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from loopclip.evals.compare.catalog import Catalog, ImageQueries
from loopclip.evals.compare.index_checks import check_mean_embedding, check_paired_embeddings
from loopclip.evals.compare.index_file import IndexFile
from loopclip.evals.compare.search import QueryEmbeddings, SearchResults
from loopclip.evals.embedder import Embedder
from loopclip.evals.metrics import MetricWithError, estimate_mean
from loopclip.runtime.errors import UserError
from loopclip.runtime.sql import Row

CHECKED_IMAGE_COUNT = 5  # the teacher is slow, and a wrong index shows in every image
CHECKED_ROW_COUNT = 1024


class QuerySet(NamedTuple):
    """The queries of one `kind`, "text" or "image"."""

    kind: str
    labels: Sequence[str]  # the texts, or the images' keys
    embeddings: QueryEmbeddings
    image_indices: Sequence[int] = ()  # into the catalog


def build_text_queries(texts: Sequence[str], student: Embedder, teacher: Embedder) -> QuerySet:
    """Embed `texts` with `teacher`, and with `student` unless it lacks a text tower and so relies on the teacher's."""
    teacher_embeddings = teacher.embed_texts(texts)
    student_embeddings = student.embed_texts(texts) if student.tokenizer else teacher_embeddings
    if not student_embeddings.isfinite().all():
        raise UserError("The model's embeddings of --queries are not finite.")
    excluded_rows = torch.full((len(texts),), -1)
    return QuerySet("text", texts, QueryEmbeddings(teacher_embeddings, student_embeddings, excluded_rows))


def build_image_queries(
    queries: ImageQueries, catalog: Catalog, index: IndexFile, teacher: Embedder | None
) -> QuerySet:
    """Add the teacher's embeddings to `queries`: from `index` where it has them, and else from `teacher`."""
    rows = catalog.rows[queries.image_indices]
    teacher_embeddings = index.read_embeddings(rows)
    is_missing = ~teacher_embeddings.any(1).numpy()
    checked = np.flatnonzero(~is_missing)
    checked = checked[:: max(1, len(checked) // CHECKED_IMAGE_COUNT)][:CHECKED_IMAGE_COUNT]
    if len(checked):
        recomputed = catalog.embed_images(teacher, queries.image_indices[checked]) if teacher else None
        check_paired_embeddings(teacher_embeddings[checked], queries.student[checked], recomputed)
    if teacher and is_missing.any():
        teacher_embeddings[is_missing] = catalog.embed_images(teacher, queries.image_indices[is_missing])
    is_usable = teacher_embeddings.any(1)
    embeddings = QueryEmbeddings(
        teacher_embeddings[is_usable], queries.student[is_usable], torch.tensor(rows)[is_usable]
    )
    image_indices = queries.image_indices[is_usable.numpy()]
    return QuerySet("image", catalog.keys.take(image_indices).to_pylist(), embeddings, image_indices.tolist())


def check_index_space(index: IndexFile, teacher: Embedder) -> None:
    """Raise UserError if `index` is not in the embedding space of `teacher`. This needs none of its images."""
    indexed = index.read_embeddings(np.arange(min(index.row_count, CHECKED_ROW_COUNT)))
    generator = np.random.default_rng(0)
    # Enlarged noise has smooth patches of color, and is nearer to photographs than plain noise.
    grids = [generator.integers(256, size=(side, side, 3), dtype=np.uint8) for side in (4, 8, 16)]
    results = teacher.iterate_embeddings(grids, Image.fromarray, lambda _: None)
    check_mean_embedding(indexed, torch.stack([embedding for _, _, embedding in results]))


def slice_by_query_set(query_sets: Sequence[QuerySet]) -> Iterator[tuple[QuerySet, slice]]:
    """Yield each of `query_sets` with the slice of its queries in their concatenation."""
    start = 0
    for query_set in query_sets:
        yield query_set, slice(start, start + len(query_set.labels))
        start += len(query_set.labels)


def build_recall_rows(query_sets: Sequence[QuerySet], results: SearchResults, k_values: Sequence[int]) -> list[Row]:
    """Return a row for each kind of query, index and k. The recall is null if the index has no more than k items."""
    rows = []
    for query_set, query_slice in slice_by_query_set(query_sets):
        for index_name, index_results in results.by_index.items():
            gap = estimate_mean(results.mixed_gaps[query_slice] if index_name == "mixed" else None)
            for k in k_values:
                recalls = index_results.mark_hits(k)[query_slice].double().mean(1)
                recall = estimate_mean(recalls) if k < index_results.item_count else MetricWithError()
                rows.append(
                    {
                        "query": query_set.kind,
                        "index": index_name,
                        "k": k,
                        "recall": recall.value,
                        "se_recall": recall.error,
                        "queries": len(query_set.labels),
                        "items": index_results.item_count,
                        "mixed_gap": gap.value,
                        "se_mixed_gap": gap.error,
                    }
                )
    return rows
