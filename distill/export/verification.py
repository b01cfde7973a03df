"""Comparing an export with its student: their agreement, the quantization error on the hold-out, and latency."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from loopclip.bank.store.manifest import HOLDOUT
from loopclip.bank.store.reader import Bank, BankTexts
from loopclip.bank.transforms import normalize_images
from loopclip.distill.export.metadata import TowerName
from loopclip.distill.export.tokenizer import PROBE_TEXTS
from loopclip.distill.runs.loading import LoadedModel
from loopclip.distill.train.size import QUERY_TOKEN_COUNT
from loopclip.evals.embedder import Embedder, TextOnlyEmbedder
from loopclip.evals.harness import EvalSet, TextEvalSet
from loopclip.evals.neighbor_overlap import Queries
from loopclip.runtime.console import Progress
from loopclip.runtime.seeding import derive_seed
from loopclip.runtime.splits import TEXTS_SPLIT

PROBE_BATCH_SIZES = (1, 2, 5)
COMPARED_METRICS = ("zero_shot", "i2t_r1", "t2i_r1", "knn", "index_overlap", "text_overlap", "centred_cos")
# A teacher's text tower takes about 0.1 s for each text.
MAX_PROMPTS = 200
MAX_CAPTIONS = 500
CALLS_PER_ROUND = 3  # the first is a warm-up that refills the CPU caches, and is not timed


@dataclass
class QuantizationReport:
    measured_on: str  # as in "2,000 hold-out images"
    cosines: dict[TowerName, float]  # the mean, between the export's embeddings and the student's
    scores: dict[str, tuple[float, float]]  # by metric: the student's, then the export's


@dataclass(kw_only=True)
class ExportMeasurements:
    min_cosine: float  # between the export's embeddings and the student's
    quantization: QuantizationReport | None = None
    latency: str | None = None  # sentences for the model card


@torch.no_grad()
def compute_min_cosine(student: Embedder, exported: Embedder, towers: tuple[TowerName, ...]) -> float:
    """Return the lowest cosine between `student` and `exported`, on smooth random images and `PROBE_TEXTS`."""
    generator = torch.Generator().manual_seed(0)
    cosines = []
    for batch_size in PROBE_BATCH_SIZES:
        if "vision" in towers:
            noise = torch.rand(batch_size, 3, 7, 7, generator=generator)
            images = F.interpolate(noise, student.preprocess.size, mode="bilinear")
            images = normalize_images(images, student.preprocess)
            cosines.append(F.cosine_similarity(student.model.encode_image(images), exported.model.encode_image(images)))
        if "text" in towers:
            texts = PROBE_TEXTS[:batch_size]
            cosines.append(F.cosine_similarity(student.embed_texts(texts), exported.embed_texts(texts)))
    return torch.cat(cosines).min().item()


def measure_quantization_on_images(
    loaded: LoadedModel,
    bank: Bank,
    exported: Embedder,
    towers: tuple[TowerName, ...],
    queries: Sequence[str],
    is_unseen: np.ndarray,
) -> QuantizationReport:
    """Score `loaded` and `exported` on the hold-out images of `bank` that the mask `is_unseen` selects.

    A tower that is not in `towers` is the student's on both sides.
    """
    assert loaded.run is not None
    student = loaded.embedder
    trained_config = loaded.run.run_config.shape
    # The bank already stores the embeddings of a frozen tower.
    if "text" not in towers and trained_config.text is None and not loaded.adaptation_directories:
        student = replace(student, tokenizer=None)
    if "vision" not in towers and trained_config.frozen_vision and not loaded.adaptation_directories:
        student = TextOnlyEmbedder(student.model, student.preprocess, student.device_context, student.tokenizer)
    holdout = _build_holdout_set(bank, is_unseen, embeds_text=student.tokenizer is not None)
    holdout.configure_search(bank, Queries.from_strings(queries, bank, student.device_context) if queries else None)
    cosines: dict[TowerName, float] = {}
    image_count = len(holdout.rows) * (2 if "vision" in towers else 1)
    with Progress("measuring the quantization error", image_count, "images") as progress:
        original = holdout.embed(student, progress)
        quantized = original
        if "vision" in towers:
            quantized = quantized._replace(images=exported.embed_images(bank, holdout.rows, progress))
            cosines["vision"] = F.cosine_similarity(original.images, quantized.images).mean().item()
    if "text" in towers:
        quantized = quantized._replace(
            captions=exported.embed_texts(holdout.texts) if holdout.texts else None,
            classes=exported.embed_classes(holdout.prompts) if any(holdout.prompts) else None,
            queries=exported.embed_texts(holdout.queries) if queries else None,
        )
        pairs = [
            (original.captions, quantized.captions),
            (original.classes, quantized.classes),
            (original.queries, quantized.queries),
        ]
        text_cosines = [
            F.cosine_similarity(before, after) for before, after in pairs if before is not None and after is not None
        ]
        if text_cosines:
            cosines["text"] = torch.cat(text_cosines).mean().item()
    original_scores = holdout.score(original)
    quantized_scores = holdout.score(quantized)
    scores = {}
    for name in COMPARED_METRICS:
        original_score = original_scores.get(name)
        if original_score is not None:
            scores[name] = (original_score, quantized_scores[name] or 0.0)
    return QuantizationReport(f"{len(holdout.rows):,} hold-out images", cosines, scores)


def measure_quantization_on_texts(
    student: Embedder, holdout_texts: BankTexts, exported: Embedder, queries: Sequence[str]
) -> QuantizationReport:
    """Score the text towers of `student` and `exported` on `queries`, or else on a sample of `holdout_texts`."""
    bank = holdout_texts.bank
    if queries:
        texts = Queries.from_strings(queries, bank, student.device_context)
    else:
        texts = Queries.from_texts(holdout_texts.sample(MAX_CAPTIONS, derive_seed(0, "rounding")))
    eval_set = TextEvalSet(TEXTS_SPLIT, *texts, BankTexts.from_text_files(bank, held_out=False))
    original = student.embed_texts(eval_set.texts)
    quantized = exported.embed_texts(eval_set.texts)
    original_metrics = eval_set.compute_metrics(original)
    quantized_metrics = eval_set.compute_metrics(quantized)
    return QuantizationReport(
        f"{len(eval_set.texts):,} {'queries' if queries else 'held-out texts'}",
        {"text": F.cosine_similarity(original, quantized).mean().item()},
        {
            name: (original_metrics[name].value or 0.0, quantized_metrics[name].value or 0.0)
            for name in COMPARED_METRICS
            if name in original_metrics and name in quantized_metrics
        },
    )


def _build_holdout_set(bank: Bank, is_unseen: np.ndarray, embeds_text: bool) -> EvalSet:
    """Return the hold-out where `is_unseen`, subsampled to about `MAX_CAPTIONS` and `MAX_PROMPTS` if `embeds_text`."""
    if not embeds_text:
        return EvalSet(bank, HOLDOUT, is_unseen)
    caption_counts = bank.read_metadata(bank.get_split_rows(HOLDOUT)).caption_count * is_unseen
    order = np.random.default_rng(derive_seed(0, "rounding")).permutation(len(caption_counts))
    keep_mask = np.zeros(len(caption_counts), bool)
    keep_mask[order] = np.cumsum(caption_counts[order]) - caption_counts[order] < MAX_CAPTIONS
    holdout = EvalSet(bank, HOLDOUT, keep_mask & is_unseen)
    holdout.prompts = [prompts[: max(1, MAX_PROMPTS // len(holdout.prompts))] for prompts in holdout.prompts]
    return holdout


def measure_onnx_latency_ms(sessions: Sequence[Any], round_count: int, batch_size: int = 1) -> list[float]:
    """Return the median time of one call of each tower in `sessions`, on `batch_size` images or texts.

    The sessions are interleaved over `round_count` rounds, so that background load affects them equally.
    """
    batches = [_create_timed_inputs(session, batch_size) for session in sessions]
    durations: list[list[float]] = [[] for _ in sessions]
    for _ in range(round_count):
        for session, batch, session_durations in zip(sessions, batches, durations, strict=True):
            for call_index in range(CALLS_PER_ROUND):
                start_time = time.perf_counter()
                session.run(None, batch)
                if call_index > 0:
                    session_durations.append(1000 * (time.perf_counter() - start_time))
    return [median(session_durations) for session_durations in durations]


def _create_timed_inputs(session: Any, batch_size: int) -> dict[str, np.ndarray]:
    """Return `batch_size` random images, or as many texts of `QUERY_TOKEN_COUNT` tokens, as `session` takes them."""
    (graph_input,) = session.get_inputs()
    shape = graph_input.shape[1:]
    if len(shape) == 3:
        return {graph_input.name: np.random.default_rng(0).random((batch_size, *shape), np.float32)}
    # A graph with a named sequence axis pads its input itself.
    length = QUERY_TOKEN_COUNT if isinstance(shape[0], str) else shape[0]
    # A causal tower takes the last id as its end token, and stops at that id's first occurrence.
    tokens = np.full((batch_size, length), 3, np.int32 if graph_input.type == "tensor(int32)" else np.int64)
    tokens[:, : QUERY_TOKEN_COUNT - 1] = 2
    return {graph_input.name: tokens}
