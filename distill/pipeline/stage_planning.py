"""The stages of a run with a target: a series of ever smaller students, each with its parent and its latency."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.loading import get_teacher_info
from loopclip.distill.config.architecture import FROZEN, build_student_config
from loopclip.distill.config.recipe import Recipe
from loopclip.distill.config.stages import can_inherit_from
from loopclip.distill.pipeline.frontier import FrontierStage
from loopclip.distill.student import StudentConfig
from loopclip.models.towers import TextTower, VisionTower
from loopclip.runtime.console import log_info
from loopclip.runtime.errors import UserError, import_extra
from loopclip.runtime.workspace import Workspace

# For a ViT-B/16, the students up to 12 have the teacher's width, at 160, 112, 80 and 64 px.
IMAGE_SPEEDUPS = (2, 4, 8, 12, 16, 32, 64)
TEXT_SPEEDUPS = (2, 4, 8, 16, 32)
LATENCY_ROUND_COUNT = 8


def plan_stages(recipe: Recipe, bank: Bank, base_name: str, workspace: Workspace) -> list[FrontierStage]:
    """Return the stages of `recipe` on `bank`, largest first. Their runs' names start with `base_name`."""
    log_info("Measuring each stage's latency in onnxruntime.")
    stages: list[FrontierStage] = []
    configs_by_run: dict[str, StudentConfig] = {}
    for speedup, options, config in _iterate_students(recipe, bank):
        gmacs = config.trained_towers[0].count_gmacs(config.embed_dim)
        if stages and gmacs >= stages[-1].gmacs:
            continue
        parent_names = [name for name, source in configs_by_run.items() if _is_suitable_parent(source, config, bank)]
        if recipe.stages and parent_names:
            options |= {"inherit_from": parent_names[-1]}
        run_name = workspace.get_available_run_name(f"{base_name}-{speedup}x")
        stage = FrontierStage(run=run_name, options=options, gmacs=gmacs, latency_ms=measure_latency_ms(config))
        log_info(f"  {run_name}: {gmacs:.3g} GMACs, {stage.latency_ms:,.1f} ms")
        stages.append(stage)
        configs_by_run[run_name] = config
    return stages


def _iterate_students(recipe: Recipe, bank: Bank) -> Iterator[tuple[int, dict[str, Any], StudentConfig]]:
    """Yield each speedup at which `recipe` has a student, with the keys that select that student and its config."""
    teacher = get_teacher_info(bank)
    is_text_only = recipe.student == FROZEN
    for index, speedup in enumerate(TEXT_SPEEDUPS if is_text_only else IMAGE_SPEEDUPS):
        options: dict[str, Any] = {"text_speedup" if is_text_only else "speedup": speedup}
        try:
            config = build_student_config(recipe.with_values(**options), teacher, bank)
        except UserError:
            if index == 0:
                raise
            return  # the architecture has no smaller student
        if not is_text_only and config.vision.inherited and config.vision.width == teacher.width:
            # This keeps every neuron. A later stage that needs them all could not be an exact copy otherwise.
            options = {"width": config.vision.width, "image_size": config.vision.preprocess.size}
            config = build_student_config(recipe.with_values(**options), teacher, bank)
        yield speedup, options, config


def _is_suitable_parent(source: StudentConfig, student: StudentConfig, bank: Bank) -> bool:
    """A narrowed `student` has more tokens than the last stages of full width, and so starts from an earlier one."""
    return source.vision.tokens >= student.vision.tokens and can_inherit_from(student, source, bank.teacher.embed_dim)


@torch.no_grad()
def measure_latency_ms(config: StudentConfig) -> float:
    """Measure one input through the fp32 ONNX graph of the first tower that `config` trains, with random weights."""
    import_extra("onnx", "onnx")
    import_extra("onnxruntime", "onnx")
    from loopclip.distill.export.loading import create_onnx_session
    from loopclip.distill.export.onnx_graph import build_text_graph, build_vision_graph
    from loopclip.distill.export.to_onnx import save_graph
    from loopclip.distill.export.verification import measure_onnx_latency_ms

    generator = torch.Generator().manual_seed(0)
    if config.frozen_vision and config.text:
        graph = build_text_graph(TextTower(config.text, config.embed_dim, generator))
    else:  # an export merges deltas into plain blocks
        vision = config.vision.without_loops() if config.vision.delta_rank else config.vision
        graph = build_vision_graph(VisionTower(vision, config.embed_dim, generator))
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "tower.onnx")
        save_graph(graph, path, "fp32")
        (latency_ms,) = measure_onnx_latency_ms([create_onnx_session(path)], LATENCY_ROUND_COUNT)
    return latency_ms
