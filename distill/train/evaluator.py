"""A student's `eval` rows: its metrics beside those of the teacher, a constant vector and a random initialization."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopclip.bank.store.manifest import HOLDOUT
from loopclip.bank.store.reader import Bank, BankTexts
from loopclip.distill.config.run_config import RunConfig
from loopclip.distill.runs.aligned_student import ALIGNMENT_PAIR_COUNT, fit_student_rotation, sample_alignment_rows
from loopclip.distill.student import Student
from loopclip.distill.train.calibration import calibrate_tower
from loopclip.distill.train.eval_subsets import select_eval_images, select_eval_texts
from loopclip.evals import metrics
from loopclip.evals.embedder import Embedder, TextOnlyEmbedder
from loopclip.evals.harness import Embeddings, EvalSet, TextEvalSet, find_worst_images
from loopclip.evals.metrics import MetricsWithErrors, MetricWithError
from loopclip.evals.neighbor_overlap import Queries, sample_indices
from loopclip.ledgers.schema import (
    COLUMNS,
    METRIC_NAMES,
    METRIC_PREFIXES,
    MIXED_GAP_COLUMNS,
    PRIMARY_METRICS,
    QUERY_PRIMARY_METRICS,
    STANDARD_ERROR_PREFIX,
    TEXT_PRIMARY_METRICS,
)
from loopclip.ledgers.summary import has_too_few_queries
from loopclip.models.config import match_layer_indices
from loopclip.models.towers import IntermediateSpec, Tokenizer
from loopclip.runtime.console import Progress
from loopclip.runtime.device import DeviceContext
from loopclip.runtime.errors import UserError
from loopclip.runtime.seeding import derive_seed, sample_rows
from loopclip.runtime.splits import MIN_EVAL_IMAGES, TEXTS_SPLIT
from loopclip.runtime.sql import Row

# The alignment and the random-initialization baseline are diagnostics, so they get one image per this many samples.
SAMPLES_PER_DIAGNOSTIC_IMAGE = 64
MIN_DIAGNOSTIC_IMAGES = 128
LAYER_CKA_IMAGE_COUNT = 1000
IMAGE_ONLY_METRICS = {"agree_cos", "centred_cos", "eff_rank", "index_overlap", "knn", "text_overlap"}
NOISE_MARGIN_STANDARD_ERRORS = 3
MAX_EVALUATIONS = 10
# Training on an input costs about three times as much as evaluating it, so this keeps evaluation near 3% of a run.
TRAIN_SAMPLES_PER_EVAL_INPUT = 10

MetricsByModel = dict[str, MetricsWithErrors]  # the keys are those of METRIC_PREFIXES


class Evaluator:
    """Evaluates students of `run_config` on `eval_sets`, the user's `queries` and `holdout_texts`.

    `rows` are the training rows of `bank`, on a sample of which the Procrustes alignment is fitted.
    """

    def __init__(
        self,
        *,
        run_config: RunConfig,
        bank: Bank,
        rows: np.ndarray,
        eval_sets: Sequence[EvalSet],
        tokenizer: Tokenizer | None,
        device_context: DeviceContext,
        queries: Sequence[str] = (),
        holdout_texts: BankTexts | None = None,
    ) -> None:
        if queries and not bank.teacher.has_text:
            raise UserError(f"--queries needs a text tower, and {bank.teacher.name} has none. Leave it out.")
        eval_sets = select_eval_images(eval_sets, run_config.settings.eval_subset)
        holdout_texts = select_eval_texts(holdout_texts, run_config.settings.eval_subset)
        self.run_config = run_config
        self.bank = bank
        self.tokenizer = tokenizer
        self.device_context = device_context
        self.frozen_vision = run_config.shape.frozen_vision
        self.has_text_tower = run_config.shape.text is not None

        self.queries = Queries.from_strings(queries, bank, device_context) if queries else None
        holdout_queries = Queries.from_texts(holdout_texts) if self.has_text_tower and holdout_texts else None
        for eval_set in eval_sets:
            eval_set.configure_search(bank, self.queries or (None if eval_set.query_source else holdout_queries))
        self.eval_sets = [eval_set for eval_set in eval_sets if eval_set.query_source or not self.frozen_vision]
        # With no image to search, the embeddings of the user's queries can still be compared with the teacher's.
        queries_by_name = {
            TEXTS_SPLIT: holdout_queries,
            "queries": self.queries if self.has_text_tower and not eval_sets else None,
        }
        gallery = BankTexts.from_text_files(bank, held_out=False)
        self.text_sets = [TextEvalSet(name, *texts, gallery) for name, texts in queries_by_name.items() if texts]

        diagnostic_count = max(run_config.sample_count // SAMPLES_PER_DIAGNOSTIC_IMAGE, MIN_DIAGNOSTIC_IMAGES)
        pair_count = ALIGNMENT_PAIR_COUNT if run_config.keeps_rotation else min(diagnostic_count, ALIGNMENT_PAIR_COUNT)
        self.alignment_rows = sample_alignment_rows(rows, 0 if self.frozen_vision else pair_count, run_config.seed)
        self.baseline_image_counts: dict[str, int] = {}
        for eval_set in eval_sets:
            image_count = len(eval_set.rows)
            needs_all = eval_set.has_ranking_metrics or self.frozen_vision
            self.baseline_image_counts[eval_set.name] = image_count if needs_all else min(image_count, diagnostic_count)
        self.baselines: dict[str, MetricsByModel] = {}  # by data set, computed in the first evaluation

    @property
    def dataset_names(self) -> list[str]:
        return [eval_set.name for eval_set in self.eval_sets] + [text_set.name for text_set in self.text_sets]

    @property
    def image_count(self) -> int:
        """The number of images that one evaluation embeds."""
        if self.frozen_vision:
            return 0
        return len(self.alignment_rows) + sum(len(eval_set.rows) for eval_set in self.eval_sets)

    @property
    def texts(self) -> list[str]:
        """The texts that one evaluation embeds."""
        text_lists = [text_set.texts for text_set in self.text_sets]
        if self.has_text_tower:
            text_lists += [texts for eval_set in self.eval_sets for texts in (eval_set.texts, *eval_set.prompts)]
        return [text for texts in text_lists for text in texts]

    def get_eval_steps(self) -> range:
        """Return the steps to evaluate before the last. They do not depend on time, so that seeds can be averaged."""
        run_config = self.run_config
        if run_config.settings.eval_every:
            return range(0, run_config.steps, run_config.settings.eval_every)
        input_count = max(self.image_count + len(self.texts), 1)
        eval_count = min(run_config.sample_count // (TRAIN_SAMPLES_PER_EVAL_INPUT * input_count) + 1, MAX_EVALUATIONS)
        interval = max(math.ceil(run_config.steps / eval_count), 1)
        return range(interval, run_config.steps, interval)

    def create_embedder(self, student: Student) -> Embedder:
        embedder_class = TextOnlyEmbedder if self.frozen_vision else Embedder
        return embedder_class(student, self.run_config.shape.vision.preprocess, self.device_context, self.tokenizer)

    def calibrate_student(self, student: Student) -> None:
        """Calibrate `student`'s image tower in place on the hold-out, if it trained in the teacher's basis."""
        holdout = next((eval_set for eval_set in self.eval_sets if eval_set.name == HOLDOUT), None)
        if holdout and self.run_config.steps and not (self.frozen_vision or self.run_config.keeps_rotation):
            calibrate_tower(student.visual, self.create_embedder(student), holdout)

    def evaluate_student(self, student: Student) -> tuple[list[Row], Tensor]:
        """Return `student`'s row for each data set, and the rotation that aligns it with the teacher."""
        embedder = self.create_embedder(student)
        baseline_image_count = 0 if self.baselines else sum(self.baseline_image_counts.values())
        with Progress("scoring", self.image_count + baseline_image_count, "images") as progress:
            self.baselines = self.baselines or self._compute_baselines(progress)
            rotation = self._fit_rotation(embedder, progress)
            rows = [
                self._build_eval_row(eval_set, eval_set.embed(embedder, progress), rotation)
                for eval_set in self.eval_sets
            ]
        for text_set in self.text_sets:
            rows.append(self._build_text_row(text_set, embedder.embed_texts(text_set.texts), rotation))
        shared_columns = {
            "loops": student.towers[-1 if self.frozen_vision else 0].stack.schedule.max_loop_count,
            "frame_pairs": len(self.alignment_rows),
            "keeps_rotation": self.run_config.keeps_rotation,
        }
        return [row | shared_columns for row in rows], rotation

    @torch.no_grad()
    def compute_layer_cka(self, student: Student, eval_set: EvalSet) -> list[float | None]:
        """Return the CKA on `eval_set` of each stored teacher layer's CLS with `student`'s at that relative depth."""
        bank = eval_set.bank
        rows = sample_rows(eval_set.rows, LAYER_CKA_IMAGE_COUNT, derive_seed(0, "layers"))
        student_depth = student.visual.stack.schedule.depth
        intermediates = IntermediateSpec(match_layer_indices(bank.manifest.layers, bank.teacher.depth, student_depth))
        batches = self.create_embedder(student).iterate_image_batches(bank, rows)
        # Both are [images, layers, width].
        student_cls = torch.cat([student.visual(images, intermediates)[1][:, :, 0].cpu() for images in batches])
        teacher_cls = torch.cat(
            [torch.from_numpy(bank.read_features("layers", row)[:, :, 0].copy()) for row in rows[:, None]]
        )
        layer_indices = range(student_cls.shape[1])
        return [metrics.compute_linear_cka(student_cls[:, index], teacher_cls[:, index]) for index in layer_indices]

    @property
    def _reported_model(self) -> str:
        """The key of METRIC_PREFIXES for the student as it is loaded."""
        return "rotated" if self.run_config.keeps_rotation else "student"

    def _fit_rotation(self, embedder: Embedder, progress: Progress) -> Tensor:
        if self.frozen_vision:  # the image embeddings are the teacher's
            return torch.eye(self.run_config.shape.embed_dim)
        return fit_student_rotation(embedder, self.bank, self.alignment_rows, progress)

    def _rotate_embeddings(self, embeddings: Embeddings, rotation: Tensor) -> Embeddings:
        """Apply `rotation` to the `embeddings` of each trained tower, but not to the teacher's frozen text tower's."""
        rotated = embeddings.map_tensors(lambda tensor: F.normalize(tensor @ rotation, dim=1))
        return rotated if self.has_text_tower else embeddings._replace(images=rotated.images)

    def _build_eval_row(self, eval_set: EvalSet, embeddings: Embeddings, rotation: Tensor) -> Row:
        embeddings_by_model = {"student": embeddings}
        if not self.frozen_vision:
            embeddings_by_model["rotated"] = self._rotate_embeddings(embeddings, rotation)
        metrics_by_model = {
            model: self._estimate_metrics(eval_set, model_embeddings)
            for model, model_embeddings in embeddings_by_model.items()
        }
        metrics_by_model |= self.baselines[eval_set.name]
        row: Row = {
            "dataset": eval_set.name,
            **eval_set.get_sizes(),
            "query_source": eval_set.query_source,
            "floor_images": self.baseline_image_counts[eval_set.name],
        }
        query_metrics = QUERY_PRIMARY_METRICS if self.queries else ()
        if self.frozen_vision:  # image-only metrics would compare the teacher with itself
            text_metrics_by_model = {
                model: {name: value for name, value in model_metrics.items() if name not in IMAGE_ONLY_METRICS}
                for model, model_metrics in metrics_by_model.items()
            }
            return self._add_metrics(row, text_metrics_by_model, query_metrics or TEXT_PRIMARY_METRICS)
        row = self._add_metrics(row, metrics_by_model, query_metrics or PRIMARY_METRICS)
        reported_embeddings = embeddings_by_model[self._reported_model]
        gaps = eval_set.estimate_mixed_gaps(reported_embeddings)
        for name in MIXED_GAP_COLUMNS:
            row[name], row[STANDARD_ERROR_PREFIX + name] = gaps.get(name, MetricWithError())
        return row | find_worst_images(eval_set, reported_embeddings.images)

    def _build_text_row(self, text_set: TextEvalSet, embeddings: Tensor, rotation: Tensor) -> Row:
        metrics_by_model = {"student": text_set.compute_metrics(embeddings)}
        if not self.frozen_vision:
            metrics_by_model["rotated"] = text_set.compute_metrics(F.normalize(embeddings @ rotation, dim=1))
        metrics_by_model |= self.baselines[text_set.name]
        row: Row = {"dataset": text_set.name, **text_set.get_sizes(), "query_source": TEXTS_SPLIT}
        row = self._add_metrics(row, metrics_by_model, PRIMARY_METRICS)
        # If an image tower is trained, the acceptance threshold applies to it alone.
        return row if self.frozen_vision else row | {"bar": None}

    def _add_metrics(self, row: Row, metrics_by_model: MetricsByModel, primary_metrics: Sequence[str]) -> Row:
        """Return `row` with every model's metrics, their standard errors, the normalized score and `bar`."""
        for name in METRIC_NAMES:
            for model, prefix in METRIC_PREFIXES.items():
                row[prefix + name] = metrics_by_model.get(model, {}).get(name, MetricWithError()).value
            error_column = STANDARD_ERROR_PREFIX + name
            if error_column in COLUMNS:
                row[error_column] = metrics_by_model[self._reported_model].get(name, MetricWithError()).error
        row |= compute_normalized_score(row, METRIC_PREFIXES[self._reported_model], primary_metrics)
        return row | {"bar": self._check_threshold(row)}

    def _estimate_metrics(
        self, eval_set: EvalSet, embeddings: Embeddings, image_indices: Tensor | None = None
    ) -> MetricsWithErrors:
        """Score `embeddings` on `eval_set`, or only on its images at `image_indices`."""
        image_metrics = eval_set.compute_metrics(embeddings, image_indices)
        return image_metrics | (eval_set.compute_text_metrics(embeddings) if self.has_text_tower else {})

    def _compute_baselines(self, progress: Progress) -> dict[str, MetricsByModel]:
        """Score the teacher, a constant vector and a randomly initialized student on each data set."""
        random_student = Student(self.run_config.shape, derive_seed(self.run_config.seed, "floor"))
        random_student.set_device_and_dtype(self.device_context.device, self.device_context.dtype)
        random_embedder = self.create_embedder(random_student)
        baselines = {}
        for eval_set in self.eval_sets:
            image_count = self.baseline_image_counts[eval_set.name]
            is_subset = image_count < len(eval_set.rows)
            indices = sample_indices(np.arange(len(eval_set.rows)), image_count) if is_subset else None
            random_embeddings = eval_set.embed(random_embedder, progress, indices)
            baselines[eval_set.name] = {
                "teacher": self._estimate_metrics(eval_set, eval_set.teacher),
                "constant": self._estimate_constant_baseline(eval_set),
                "untrained": self._estimate_metrics(eval_set, random_embeddings, indices),
            }
        for text_set in self.text_sets:
            baselines[text_set.name] = {
                "teacher": text_set.compute_metrics(text_set.teacher),
                "constant": text_set.compute_metrics(metrics.make_constant_baseline(text_set.teacher)),
                "untrained": text_set.compute_metrics(random_embedder.embed_texts(text_set.texts)),
            }
        return baselines

    def _estimate_constant_baseline(self, eval_set: EvalSet) -> MetricsWithErrors:
        """Score the teacher's mean embedding in place of the images, and in text metrics in place of the texts."""
        means = eval_set.teacher.map_tensors(metrics.make_constant_baseline)
        image_metrics = eval_set.compute_metrics(eval_set.teacher._replace(images=means.images))
        return image_metrics | (eval_set.compute_text_metrics(means) if self.has_text_tower else {})

    def _check_threshold(self, row: Row) -> str | None:
        """Return whether `row` "met" or "missed" the acceptance threshold, or None if that cannot be decided."""
        if self.frozen_vision:
            student_params = self.run_config.text_params or 0
            teacher_params = self.bank.teacher.text_params
        else:
            student_params = self.run_config.vision_params
            teacher_params = self.bank.teacher.vision_params
        threshold = self.run_config.acceptance_threshold
        if not (threshold and row["headline"] and teacher_params and row["images"] >= MIN_EVAL_IMAGES):
            return None
        if has_too_few_queries(row):
            return None
        min_score, max_params_fraction = threshold
        meets_score = row["kept"] is not None and row["kept"] >= min_score
        # Sizes are quoted to two significant digits: 10.05% of the teacher's parameters is 10%.
        params_fraction = student_params / teacher_params
        meets_size = min(params_fraction, float(f"{params_fraction:.2g}")) <= max_params_fraction
        return "met" if meets_score and meets_size else "missed"


def compute_noise_margin(sample_count: int) -> float:
    """Return the gap that chance explains. No proportion of n samples has a standard error over 0.5 / sqrt(n)."""
    return NOISE_MARGIN_STANDARD_ERRORS * 0.5 / sample_count**0.5


def compute_normalized_score(row: Row, prefix: str, primary_metrics: Sequence[str] = PRIMARY_METRICS) -> Row:
    """Return the primary metric (`headline`) of `row`, and its normalized score (`kept`) with a standard error.

    The score of the model with `prefix` is scaled so that the constant baseline has 0 and the teacher 1. The metric is
    the first of `primary_metrics` on which the teacher beats that baseline by more than noise, or else at all.
    """
    gaps = {name: (row[f"teacher_{name}"] or 0) - (row[f"constant_{name}"] or 0) for name in primary_metrics}
    # On arbitrary classes, such as directories named for albums, the teacher leads only by chance.
    noise_margin = compute_noise_margin(row["images"])
    metric = next((name for min_gap in (noise_margin, 0) for name, gap in gaps.items() if gap > min_gap), None)
    if metric is None or row[prefix + metric] is None:
        return {"headline": metric, "kept": None, STANDARD_ERROR_PREFIX + "kept": None}
    score = (row[prefix + metric] - row[f"constant_{metric}"]) / gaps[metric]
    error = row[STANDARD_ERROR_PREFIX + metric]
    return {"headline": metric, "kept": score, STANDARD_ERROR_PREFIX + "kept": error and error / gaps[metric]}
