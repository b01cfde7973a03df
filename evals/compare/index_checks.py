"""Checks that the teacher embedded an index. Another model's index of the same size gives meaningless recalls."""

import torch.nn.functional as F
from torch import Tensor

from loopclip.runtime.errors import UserError

MIN_TEACHER_COSINE = 0.95  # another resize or precision stays above this
SAME_MODEL_COSINE = 0.999
MAX_STUDENT_DISTANCE_RATIO = 0.5  # a student's own rows are this much nearer to it than to the teacher
RANK_TOLERANCE = 1e-4  # covers rows that were stored in float16
MIN_STUDENT_COSINE = 0.25  # two unrelated embedding spaces have cosines near zero
# A model's images have a mean of norm about 0.6. Its direction varies little with their domain.
MIN_MEAN_NORM = 0.3
MIN_MEAN_COSINE = 0.2
INDEX_ADVICE = "Give the teacher's index, as `loopclip embed teacher SRC` writes it."


def check_paired_embeddings(indexed: Tensor, student: Tensor, teacher: Tensor | None) -> None:
    """Raise UserError unless `indexed` agrees with `teacher`'s embeddings of the same images, or else `student`'s."""
    student_cosine = (indexed * student).sum(1).median().item()
    cosine = student_cosine if teacher is None else (indexed * teacher).sum(1).median().item()
    is_nearer_to_student = 1 - student_cosine < MAX_STUDENT_DISTANCE_RATIO * (1 - cosine)
    if is_nearer_to_student and cosine < SAME_MODEL_COSINE and student_cosine > MIN_TEACHER_COSINE:
        raise UserError(f"--index holds a student's embeddings, not the teacher's. {INDEX_ADVICE}")
    if teacher is None:
        is_paired = cosine >= MIN_STUDENT_COSINE
    else:
        # In a narrow domain, different images have a high cosine too, but a row is still nearest to its own image.
        cosines = indexed @ teacher.T
        is_nearest = cosines.diagonal() >= cosines.amax(1) - RANK_TOLERANCE
        is_paired = cosine >= MIN_TEACHER_COSINE and 2 * int(is_nearest.sum()) >= len(is_nearest)
    if not is_paired:
        raise UserError(
            f"The rows of --index have a median cosine of {cosine:.2f} with the "
            f"{'student' if teacher is None else 'teacher'}'s embeddings of the images with their keys, and do not "
            "match them. Either --data holds other images under those keys, or another model embedded the index. "
            f"{INDEX_ADVICE}"
        )


def check_mean_embedding(indexed: Tensor, teacher: Tensor) -> None:
    """Raise UserError if the mean of `indexed` is unrelated to that of `teacher`'s embeddings of any other images."""
    index_mean = indexed.mean(0)
    teacher_mean = teacher.mean(0)
    cosine = F.cosine_similarity(index_mean, teacher_mean, dim=0).item()
    if min(index_mean.norm(), teacher_mean.norm()) > MIN_MEAN_NORM and cosine < MIN_MEAN_COSINE:
        raise UserError(
            f"The mean row of --index has a cosine of {cosine:.2f} with the teacher's mean image embedding, so it "
            f"holds another model's embeddings, or texts. {INDEX_ADVICE}"
        )
