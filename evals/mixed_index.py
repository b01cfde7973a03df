"""The bias of a mixed index, in which the student embedded a random half of the items and the teacher the rest."""

import torch
from torch import Tensor

from loopclip.evals.metrics import SIMILARITY_CHUNK_SIZE

# The candidate at rank r is first with a probability of at most 2 ** (1 - r), so later ranks are negligible.
CANDIDATE_COUNT = 16


def compute_mixed_gaps(
    queries: Tensor, teacher_items: Tensor, student_items: Tensor, ids: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Return, for each of `queries`, the probability that its first result is an item of the student's, minus 0.5.

    Row i of `teacher_items` and of `student_items` embeds the same item. The probability is exact, over all random
    halves. `ids` holds the ids of the queries and of the items. A query never retrieves an item with its own id.
    """
    item_count = len(teacher_items)
    candidates = torch.cat([teacher_items, student_items])
    gaps = []
    for query_indices in torch.arange(len(queries)).split(max(1, SIMILARITY_CHUNK_SIZE // len(candidates))):
        similarities = queries[query_indices] @ candidates.T
        if ids:
            query_ids, item_ids = ids
            similarities.masked_fill_(query_ids[query_indices, None] == item_ids.repeat(2), -torch.inf)
        ranked = similarities.topk(min(CANDIDATE_COUNT, len(candidates))).indices
        gaps.append(compute_ranked_gaps(ranked % item_count, ranked >= item_count))
    return torch.cat(gaps)


def compute_ranked_gaps(items: Tensor, is_student: Tensor) -> Tensor:
    """Return each query's gap from its ranking of both models' embeddings. The arguments are [queries, ranks]."""
    # A candidate is in the index half of the time, and always if its item's higher-ranked embedding is not.
    is_second = (items[:, :, None] == items[:, None, :]).tril(-1).any(2)
    presence = torch.where(is_second, 1.0, 0.5)
    no_earlier_candidate = torch.cat([torch.ones(len(items), 1), (1 - presence[:, :-1]).cumprod(1)], 1)
    return (presence * no_earlier_candidate * torch.where(is_student, 0.5, -0.5)).sum(1)
