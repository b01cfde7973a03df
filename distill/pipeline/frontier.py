"""The stored record of a run with a target: its stages, their measurements, and the choice among them."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from loopclip.distill.pipeline.retention import Retention
from loopclip.distill.runs.layout import FRONTIER_FILENAME, make_corrupt_file_error
from loopclip.runtime.config import FrozenConfig, format_validation_error
from loopclip.runtime.console import format_cell
from loopclip.runtime.splits import MIN_EVAL_IMAGES
from loopclip.runtime.sql import Row
from loopclip.runtime.workspace import write_text_atomically


class FrontierStage(FrozenConfig):
    """One student of the frontier, which is trained as an ordinary run. The field names are stored."""

    run: str
    options: dict[str, Any]  # the keywords of `distill` that give it its size and its parent
    gmacs: float
    latency_ms: float  # measured once, so that a resumed run stops at the same stage
    is_scored: bool = False
    selection: Retention | None = None  # on the half of the evaluation data that selects a stage
    report: Retention | None = None  # on the other half


class Frontier(FrozenConfig):
    """The contents of frontier.json."""

    request: str  # hash of the request, which a repeated command must match
    options: dict[str, Any]  # the keywords of `distill` that all stages share
    bank: str
    bank_revision: int
    bank_identity: str
    min_retention: float | None
    max_latency_ms: float | None
    stages: tuple[FrontierStage, ...]  # in order of decreasing GMACs

    @classmethod
    def load(cls, run_directory: Path) -> "Frontier":
        path = run_directory / FRONTIER_FILENAME
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise make_corrupt_file_error(path, format_validation_error(error)) from error

    def save(self, run_directory: Path) -> None:
        write_text_atomically(run_directory / FRONTIER_FILENAME, self.model_dump_json(indent=1))

    @property
    def scored_stages(self) -> list[FrontierStage]:
        return [stage for stage in self.stages if stage.is_scored]

    def with_scores(self, stage: FrontierStage, selection: Retention | None, report: Retention | None) -> "Frontier":
        """Return a copy in which `stage` has the retentions `selection` and `report`."""
        scored = stage.model_copy(update={"is_scored": True, "selection": selection, "report": report})
        return self.model_copy(update={"stages": tuple(scored if other == stage else other for other in self.stages)})

    def find_next_stage(self) -> FrontierStage | None:
        """Return the stage to train next, or None if no smaller student could be a better choice."""
        for stage in self.stages:
            if not stage.is_scored:
                return stage
            if self._compute_retention_shortfall(stage) > 0 if self.min_retention else self.meets_target(stage):
                return None
        return None

    def meets_target(self, stage: FrontierStage) -> bool:
        return self._compute_shortfall(stage) == 0

    def select_stage(self) -> FrontierStage:
        """Return the fastest scored stage that meets the target, or else the one that misses it by least."""
        # A target of latency alone stops at the first stage that meets it, which is then the only one.
        return min(self.scored_stages, key=lambda stage: (self._compute_shortfall(stage), stage.gmacs))

    def _compute_retention_shortfall(self, stage: FrontierStage) -> float:
        retention = stage.selection.value if stage.selection else 0
        return max(1 - retention / self.min_retention, 0) if self.min_retention else 0

    def _compute_shortfall(self, stage: FrontierStage) -> float:
        """Return the sum of the fractions by which `stage` misses each limit of the target."""
        latency_shortfall = max(1 - self.max_latency_ms / stage.latency_ms, 0) if self.max_latency_ms else 0
        return self._compute_retention_shortfall(stage) + latency_shortfall

    def build_table(self) -> list[Row]:
        """Return a row for each scored stage. `retention` is from the data that had no part in the selection."""
        selected_stage = self.select_stage()
        return [
            {
                "run": stage.run,
                "gmacs": stage.gmacs,
                "latency_ms": stage.latency_ms,
                "retention": stage.report and stage.report.value,
                "error": stage.report and stage.report.error,
                "dataset": stage.report and stage.report.dataset,
                "metric": stage.report and stage.report.metric,
                "selection_retention": stage.selection and stage.selection.value,
                "selection_error": stage.selection and stage.selection.error,
                "meets_target": self.meets_target(stage),
                "selected": stage == selected_stage,
            }
            for stage in self.scored_stages
        ]

    def format_verdict(self, run_name: str) -> str:
        """Say which stage the run `run_name` holds, whether it meets the target, and what it retains."""
        stage = self.select_stage()
        limits = {"--min-retention": self.min_retention, "--max-latency-ms": self.max_latency_ms}
        target = " ".join(f"{flag} {limit:g}" for flag, limit in limits.items() if limit)
        if not self.meets_target(stage):
            verdict = f"No student meets {target}. The nearest is {stage.run}"
        else:
            verdict = f"The {'fastest' if self.min_retention else 'largest'} student that meets {target} is {stage.run}"
        verdict += f", which is also saved as {run_name}. It takes {stage.latency_ms:,.1f} ms in onnxruntime here."
        report = stage.report
        if report is None:
            return f"{verdict} The bank has too little evaluation data to report its retention."
        score = f"{report.value:.0%} (± {report.error or 0:.0%}) of the teacher's {report.metric}"
        verdict += (
            f" On the data that did not select it, it keeps {score} on {format_cell(report.dataset)}, its lowest."
        )
        if self.min_retention and self.meets_target(stage) and report.value < self.min_retention:
            verdict += " That is below the target, so a larger stage is the safer choice."
        if report.sample_count < MIN_EVAL_IMAGES:
            verdict += f" That score has only {report.sample_count} samples, too few to rely on. Add an --eval set."
        return verdict
