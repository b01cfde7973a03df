"""Retention against measured latency, for students, their teacher at lower resolutions, and off-the-shelf models.

    python -m benchmarks.retention RUN… --bank BANK --dataset NAME --image-size 112 --rival ARCH/TAG > rows.json
    python -m benchmarks.retention_plot rows.json --out retention.svg

Each data set is an evaluation set of the bank, and each run was trained from that bank.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from typer import Argument, BadParameter, Option, run

from benchmarks.latency import measure_towers
from benchmarks.plain import copy_teacher
from loopclip.bank.store.manifest import TRAIN
from loopclip.bank.store.reader import open_bank
from loopclip.distill.init.initialize import HEAD_SAMPLE_COUNT
from loopclip.distill.init.least_squares import fit_head
from loopclip.distill.runs.layout import BANK_TEACHER_SPEC
from loopclip.distill.runs.loading import LoadedModel, load_model
from loopclip.evals.embedder import Embedder
from loopclip.evals.harness import EvalSet
from loopclip.ledgers.query import ledger_sql
from loopclip.ledgers.schema import METRIC_PREFIXES
from loopclip.models.towers import VisionTower
from loopclip.runtime.cli_options import HomeOption
from loopclip.runtime.console import PrintFormat, log_info, print_rows
from loopclip.runtime.device import create_device_context
from loopclip.runtime.seeding import sample_rows
from loopclip.runtime.sql import Row

LATENCY_ROUND_COUNT = 20


class Result(NamedTuple):
    """The retention of one model on one data set. `kind` is student, baseline or rival."""

    kind: str
    model: str
    dataset: str
    retention: float


def compute_score_ratio(scores: Mapping[str, float | None], teacher_scores: Mapping[str, float | None]) -> float:
    """Return `scores` over `teacher_scores`: for zero-shot accuracy if there is one, else the mean for both R@1."""
    metrics = ["zero_shot"] if teacher_scores.get("zero_shot") is not None else ["i2t_r1", "t2i_r1"]
    ratios = []
    for metric in metrics:
        score, teacher_score = scores.get(metric), teacher_scores.get(metric)
        if score is None or not teacher_score:
            raise BadParameter(f"There is no {metric} to compare. Each --dataset needs class names or captions.")
        ratios.append(score / teacher_score)
    return fmean(ratios)


def read_student_results(run_names: Sequence[str], datasets: Sequence[str], home: Path | None) -> Iterator[Result]:
    """Yield the final scores of `run_names` on `datasets` from the ledgers of `home`."""
    prefix = METRIC_PREFIXES["teacher"]
    for row in ledger_sql("SELECT * FROM final", home=home):
        if row["run"] in run_names and row["dataset"] in datasets:
            teacher_scores = {name.removeprefix(prefix): row[name] for name in row if name.startswith(prefix)}
            yield Result("student", row["run"], row["dataset"], compute_score_ratio(row, teacher_scores))


def score_resized_teacher(teacher: VisionTower, image_size: int, eval_sets: Sequence[EvalSet]) -> Iterator[Result]:
    """Yield the retention of `teacher` at `image_size` on `eval_sets`, with the better of two heads for each.

    The heads are the teacher's own, and one that is fitted as a student's initial head is.
    """
    bank = eval_sets[0].bank
    device_context = create_device_context("cpu", "fp32")
    tower = copy_teacher(teacher.config.with_image_size(image_size), teacher, bank, device_context)
    embedder = Embedder(None, tower.config.preprocess, device_context)
    training_rows = sample_rows(bank.get_split_rows(TRAIN), HEAD_SAMPLE_COUNT, 0)
    fit_head(tower, embedder.iterate_image_batches(bank, training_rows), bank.read_features("pooled", training_rows))
    for eval_set in eval_sets:
        batches = embedder.iterate_image_batches(bank, eval_set.rows)
        features = torch.cat([tower.forward_features(images)[0] for images in batches])
        teacher_scores = eval_set.score(eval_set.teacher)
        ratios = []
        for head_owner in (teacher, tower):
            embeddings = eval_set.teacher._replace(images=F.normalize(head_owner.forward_head(features)))
            ratios.append(compute_score_ratio(eval_set.score(embeddings), teacher_scores))
        yield Result("baseline", f"{image_size} px", eval_set.name, max(ratios))


def score_rival(spec: str, rival: LoadedModel, eval_sets: Sequence[EvalSet]) -> Iterator[Result]:
    """Yield the retention of `rival`, which was loaded from `spec`, on `eval_sets`. It uses its own text tower."""
    for eval_set in eval_sets:
        scores = eval_set.score(eval_set.embed(rival.require_text_tower().embedder))
        yield Result("rival", spec, eval_set.name, compute_score_ratio(scores, eval_set.score(eval_set.teacher)))


def measure_latencies(teacher: VisionTower, models: Mapping[str, LoadedModel], sizes: Sequence[int]) -> dict[str, Row]:
    """Time one image through `models`, and through `teacher` at its own and each of `sizes`. Return rows by name."""
    towers = [(BANK_TEACHER_SPEC, teacher), *((name, model.embedder.model.visual) for name, model in models.items())]
    for size in sizes:
        config = teacher.config.with_image_size(size)
        towers.append((f"{size} px", VisionTower(config, teacher.head.shape[1], torch.Generator().manual_seed(0))))
    return {row["model"]: row for row in measure_towers(towers, "fp32", 1, LATENCY_ROUND_COUNT)}


@torch.no_grad()
def measure_retention(
    runs: Sequence[str],
    bank_name: str | Path | None,
    datasets: Sequence[str],
    image_sizes: Sequence[int],
    rivals: Sequence[str],
    home: Path | None,
) -> list[Row]:
    """Return a row of retention and latency for each model on each of `datasets`, in the order of `datasets`."""
    bank = open_bank(bank_name, home)
    for dataset in datasets:
        if dataset not in bank.revision.splits:
            raise BadParameter(f"The bank {bank.name} has no evaluation set {dataset}.")
    eval_sets = [EvalSet(bank, dataset) for dataset in datasets]
    cpu_context = create_device_context("cpu", "fp32")
    teacher = load_model(BANK_TEACHER_SPEC, cpu_context, bank.root, home).embedder.model.visual
    models = {
        spec: load_model(spec, cpu_context, bank.root, home, hash_teacher=False, load_frozen_text=False)
        for spec in (*runs, *rivals)
    }

    log_info(f"Timing one image on {cpu_context.describe_hardware()}.")
    latency_rows = measure_latencies(teacher, models, image_sizes)
    log_info("Scoring the baselines and rivals.")
    results = list(read_student_results(runs, datasets, home))
    for image_size in image_sizes:
        results += score_resized_teacher(teacher, image_size, eval_sets)
    for spec in rivals:
        results += score_rival(spec, models[spec], eval_sets)

    rows = []
    for result in sorted(results, key=lambda result: datasets.index(result.dataset)):
        latency_row = latency_rows[result.model]
        rows.append(result._asdict() | {key: latency_row[key] for key in ("gmacs", "ms_per_input", "measured_speedup")})
    return rows


def main(
    dataset: Annotated[list[str], Option(help="Score on this evaluation set. Repeatable.")],
    runs: Annotated[list[str] | None, Argument()] = None,
    bank: Annotated[str | None, Option(help="Default: the newest.")] = None,
    image_size: Annotated[list[int] | None, Option(help="Score the teacher at this resolution. Repeatable.")] = None,
    rival: Annotated[list[str] | None, Option(help="Score this model, named as a teacher is. Repeatable.")] = None,
    home: HomeOption = None,
) -> None:
    print_rows(measure_retention(runs or [], bank, dataset, image_size or [], rival or [], home), PrintFormat.json)


if __name__ == "__main__":
    run(main)
