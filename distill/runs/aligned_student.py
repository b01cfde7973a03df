"""Loading a saved run's student in the teacher's embedding basis (Procrustes alignment), and its tokenizer."""

from typing import Any

import numpy as np
from torch import Tensor

from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.loading import load_teacher_tokenizer
from loopclip.distill.runs.checkpoint import load_training_rows
from loopclip.distill.runs.saved_run import SavedRun
from loopclip.distill.student import TOKENIZER_DIRECTORY, Student, load_tokenizer
from loopclip.evals.embedder import Embedder
from loopclip.evals.metrics import fit_rotation, to_normalized_tensor
from loopclip.models.towers import Tower
from loopclip.runtime.console import Progress
from loopclip.runtime.device import DeviceContext
from loopclip.runtime.seeding import derive_seed, sample_rows

ALIGNMENT_PAIR_COUNT = 2500


def sample_alignment_rows(rows: np.ndarray, pair_count: int, seed: int) -> np.ndarray:
    """Return the `pair_count` training `rows` on which the run with this `seed` fits its rotation."""
    return sample_rows(rows, pair_count, derive_seed(seed, "frame"))


def fit_student_rotation(embedder: Embedder, bank: Bank, rows: np.ndarray, progress: Progress | None = None) -> Tensor:
    """Fit the Procrustes rotation from `embedder`'s embeddings of `rows` to the teacher's."""
    # A model with no finite output gets null scores, so its rotation does not matter.
    embeddings = embedder.embed_images(bank, rows, progress).nan_to_num(0, 0, 0)
    return fit_rotation(embeddings, to_normalized_tensor(bank.read_features("pooled", rows)))


def load_aligned_student(run: SavedRun, device_context: DeviceContext) -> Student:
    """Load the student of `run`, with the rotation folded into its heads if the run has `keeps_rotation`.

    A checkpoint stores no rotation, so one is fitted here, which needs the run's bank.
    """
    student = run.load_student(device_context)
    run_config = run.run_config
    if not run_config.keeps_rotation:
        return student
    if run.checkpoint:
        bank = run.open_bank()
        training_rows = load_training_rows(run.run_directory, run_config, bank)
        alignment_rows = sample_alignment_rows(training_rows, ALIGNMENT_PAIR_COUNT, run_config.seed)
        embedder = Embedder(student, run_config.shape.vision.preprocess, device_context)
        rotation = fit_student_rotation(embedder, bank, alignment_rows)
    else:
        rotation = run.load_rotation()
    rotation = rotation.to(device_context.device)
    for tower in student.towers:
        fold_into_head(tower, rotation)
    return student


def fold_into_head(tower: Tower, matrix: Tensor) -> None:
    """Multiply the output of `tower` by `matrix`, by changing its head."""
    tower.head.data = tower.head.data @ matrix
    if tower.head_bias is not None:
        tower.head_bias.data = tower.head_bias.data @ matrix


def load_student_tokenizer(run: SavedRun) -> Any:
    """Load the tokenizer of the text tower that `run` trained. Return None if it trained none."""
    text_config = run.run_config.shape.text
    if text_config is None:
        return None
    if text_config.tokenizer == "teacher":
        return load_teacher_tokenizer(run.get_teacher_root(), run.provenance.record.teacher)
    return load_tokenizer(text_config.tokenizer, None, run.run_directory / TOKENIZER_DIRECTORY)
