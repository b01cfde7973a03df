"""Exact search of the teacher's, the student's and a mixed index, in one pass over their rows."""

from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loopclip.evals.mixed_index import CANDIDATE_COUNT, compute_ranked_gaps
from loopclip.evals.neighbor_overlap import SIMILARITY_CHUNK_SIZE, TIE_TOLERANCE
from loopclip.runtime.seeding import derive_seed

MIN_COPY_COSINE = 1 - 1e-5  # the product of two equal unit vectors, less its rounding error


class QueryEmbeddings(NamedTuple):
    teacher: Tensor
    student: Tensor
    excluded_rows: Tensor  # the index row that each query may not retrieve, along with its copies, or -1


class StudentItems:
    """The student's embeddings of the sorted index `rows`, in the temporary `file`, since they may exceed memory."""

    def __init__(self, file: BinaryIO, rows: np.ndarray, embed_dim: int) -> None:
        self.file = file
        self.rows = rows
        self.embed_dim = embed_dim
        self.row_bytes = embed_dim * torch.float32.itemsize
        file.truncate(len(rows) * self.row_bytes)  # an unreadable image stays all zeros

    def write_embedding(self, row: int, embedding: Tensor) -> None:
        self.file.seek(int(self.rows.searchsorted(row)) * self.row_bytes)
        self.file.write(embedding.numpy().tobytes())

    def read_range(self, start: int, stop: int) -> Tensor:
        """Return the embeddings of the index rows from `start` to `stop`, with zeros for those that have none."""
        first, last = self.rows.searchsorted([start, stop])
        self.file.seek(int(first) * self.row_bytes)
        stored = np.frombuffer(self.file.read(int(last - first) * self.row_bytes), np.float32)
        embeddings = np.zeros((stop - start, self.embed_dim), np.float32)
        embeddings[self.rows[first:last] - start] = stored.reshape(-1, self.embed_dim)
        return torch.from_numpy(embeddings)


class TopResults:
    """The `result_count` best results so far of each query, best first. All tensors are [queries, results]."""

    def __init__(self, query_count: int, result_count: int, device: torch.device) -> None:
        self.scores = torch.full((query_count, result_count), -torch.inf, device=device)
        self.teacher_scores = self.scores.clone()  # of the same items, with the teacher's embeddings of both sides
        self.rows = torch.full_like(self.scores, -1, dtype=torch.int64)

    def add_items(self, rows: Tensor, scores: Tensor, teacher_scores: Tensor) -> None:
        """Merge in the items at the index `rows`, whose `scores` and `teacher_scores` are [queries, items]."""
        result_count = self.scores.shape[1]
        top = scores.topk(min(result_count, len(rows)))
        self.scores, order = torch.cat([self.scores, top.values], 1).topk(result_count)
        self.rows = torch.cat([self.rows, rows[top.indices]], 1).gather(1, order)
        top_teacher_scores = teacher_scores.gather(1, top.indices)
        self.teacher_scores = torch.cat([self.teacher_scores, top_teacher_scores], 1).gather(1, order)


class IndexResults(NamedTuple):
    """The student's results in one index of `item_count` items, and the teacher's among the same items."""

    student: TopResults
    teacher: TopResults
    item_count: int

    def mark_hits(self, k: int) -> Tensor:
        """Return whether each of the first `k` results is among the teacher's, or ties with its last as a copy does."""
        threshold = self.teacher.scores[:, k - 1, None] - TIE_TOLERANCE
        return (self.student.teacher_scores[:, :k] >= threshold).cpu()


class SearchResults(NamedTuple):
    by_index: dict[str, IndexResults]  # "teacher" and, if the student embedded items, "student" and "mixed"
    mixed_gaps: Tensor  # for each query


def search_indexes(
    queries: QueryEmbeddings, batches: Iterable[Tensor], student_items: StudentItems, k: int, device: torch.device
) -> SearchResults:
    """Find the first `k` results of `queries` in the teacher's embeddings `batches`, whose zero rows are skipped.

    The student's and the mixed index hold only the rows that `student_items` has too.
    """
    teacher_queries, student_queries, excluded_rows = (tensor.to(device) for tensor in queries)
    query_count = len(excluded_rows)
    reference, shared_reference, teacher = (TopResults(query_count, k, device) for _ in range(3))
    student, mixed = (TopResults(query_count, k, device) for _ in range(2))
    candidates = TopResults(query_count, CANDIDATE_COUNT, device)  # 2 × row is the teacher's, and 2 × row + 1 not
    generator = np.random.default_rng(derive_seed(0, "mixed index"))
    chunk_size = max(1, SIMILARITY_CHUNK_SIZE // query_count)
    start = 0
    item_count = 0
    shared_item_count = 0

    for chunk in (chunk for batch in batches for chunk in batch.split(chunk_size)):
        stop = start + len(chunk)
        is_valid = chunk.any(1)
        rows = torch.arange(start, stop)[is_valid].to(device)
        teacher_chunk = chunk[is_valid].to(device)
        student_chunk = student_items.read_range(start, stop)[is_valid].to(device)
        is_student_item = torch.from_numpy(generator.random(len(chunk)) < 0.5)[is_valid].to(device)
        start = stop

        reference_scores = teacher_queries @ teacher_chunk.T
        # An image with several ids has a row for each, and any student would find those first.
        is_copy = (excluded_rows[:, None] >= 0) & (reference_scores >= MIN_COPY_COSINE)
        is_excluded = is_copy | (excluded_rows[:, None] == rows)
        reference_scores.masked_fill_(is_excluded, -torch.inf)
        teacher_item_scores = (student_queries @ teacher_chunk.T).masked_fill_(is_excluded, -torch.inf)
        reference.add_items(rows, reference_scores, reference_scores)
        teacher.add_items(rows, teacher_item_scores, reference_scores)
        item_count += len(rows)

        is_shared = student_chunk.any(1)
        if not is_shared.any():
            continue
        rows = rows[is_shared]
        reference_scores = reference_scores[:, is_shared]
        teacher_item_scores = teacher_item_scores[:, is_shared]
        student_item_scores = student_queries @ student_chunk[is_shared].T
        student_item_scores.masked_fill_(is_excluded[:, is_shared], -torch.inf)
        mixed_scores = torch.where(is_student_item[is_shared], student_item_scores, teacher_item_scores)
        shared_reference.add_items(rows, reference_scores, reference_scores)
        student.add_items(rows, student_item_scores, reference_scores)
        mixed.add_items(rows, mixed_scores, reference_scores)
        candidates.add_items(2 * rows, teacher_item_scores, reference_scores)
        candidates.add_items(2 * rows + 1, student_item_scores, reference_scores)
        shared_item_count += len(rows)

    by_index = {"teacher": IndexResults(teacher, reference, item_count)}
    if shared_item_count:
        by_index["student"] = IndexResults(student, shared_reference, shared_item_count)
        by_index["mixed"] = IndexResults(mixed, shared_reference, shared_item_count)
    ranked = candidates.rows.cpu()
    return SearchResults(by_index, compute_ranked_gaps(ranked // 2, ranked % 2 == 1))
