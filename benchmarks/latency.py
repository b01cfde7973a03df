"""Image and text towers in onnxruntime, beside their teacher exported the same way.

    python -m benchmarks.latency RUN…
    python -m benchmarks.latency --bank BANK --speedup 4 --speedup 16 --recipe small --text-speedup 4

A tower's time does not depend on its weights, so each --speedup, --text-speedup and --recipe is an untrained student.
"""

import tempfile
from pathlib import Path
from typing import Annotated

import torch
from typer import Argument, BadParameter, Option, run

from loopclip.distill.config.architecture import build_student_config
from loopclip.distill.export.loading import create_onnx_session
from loopclip.distill.export.metadata import ExportPrecision
from loopclip.distill.export.onnx_graph import build_text_graph, build_vision_graph
from loopclip.distill.export.to_onnx import save_graph
from loopclip.distill.export.verification import measure_onnx_latency_ms
from loopclip.distill.init.weight_tying import merge_deltas
from loopclip.distill.runs.layout import BANK_TEACHER_SPEC
from loopclip.distill.runs.loading import load_model
from loopclip.distill.student import Student
from loopclip.distill.train.request import DistillRequest, ResolvedRequest
from loopclip.models.towers import TextTower, VisionTower
from loopclip.runtime.cli_options import FormatOption, HomeOption
from loopclip.runtime.console import PrintFormat, log_info, print_rows
from loopclip.runtime.device import create_device_context
from loopclip.runtime.sql import Row

NamedTower = tuple[str, VisionTower | TextTower]


def load_towers(
    runs: list[str],
    speedups: list[float],
    text_speedups: list[float],
    recipes: list[str],
    bank: str | Path | None,
    home: Path | None,
) -> list[NamedTower]:
    """Return the image towers and then the text towers: the teacher's first, then each that a student trains."""
    device_context = create_device_context("cpu", "fp32")
    students = [load_model(name, device_context, bank, home) for name in runs]
    if bank is None and students and students[0].bank_opener:
        bank = students[0].bank_opener().root
    teacher = load_model(BANK_TEACHER_SPEC, device_context, bank, home)
    if teacher.config is None:
        raise BadParameter(f"{teacher.name} is of no family that loopclip can write as ONNX.")
    requests = {f"--speedup {speedup:g}": DistillRequest(speedup=speedup) for speedup in speedups}
    for speedup in text_speedups:
        requests[f"--text-speedup {speedup:g}"] = DistillRequest(recipe="text", text_speedup=speedup)
    requests |= {f"--recipe {recipe}": DistillRequest(recipe=recipe) for recipe in recipes}
    entries = [(teacher.name, teacher.embedder.model, teacher.config)]
    for student in students:
        if student.run is None:
            raise BadParameter(f"{student.name} is not a run of `distill`.")
        entries.append((student.name, student.embedder.model, student.run.run_config.shape))
    for name, request in requests.items():
        recipe = ResolvedRequest.from_options(request, request.seed).recipe
        config = build_student_config(recipe, teacher.teacher, None)
        entries.append((name, Student(config, seed=0), config))
    return [
        *((name, model.visual) for name, model, config in entries if not config.frozen_vision),
        *((name, model.text) for name, model, config in entries if config.text),
    ]


@torch.no_grad()
def measure_towers(
    towers: list[NamedTower], precision: ExportPrecision, batch_size: int, repeat_count: int
) -> list[Row]:
    """Return a row of size and latency for each of `towers`. Speed-ups are relative to the first of the same kind."""
    rows: list[Row] = []
    sessions = []
    for_int8 = precision == "int8"
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, tower in towers:
            path = Path(temporary_directory) / str(len(rows)) / "tower.onnx"
            path.parent.mkdir()
            if isinstance(tower, VisionTower):
                save_graph(build_vision_graph(merge_deltas(tower), for_int8), path, precision)
                tower_columns: Row = {"tower": "vision", "image_size": tower.config.preprocess.size}
            else:
                save_graph(build_text_graph(tower, for_int8), path, precision)
                tower_columns = {"tower": "text", "image_size": None}
            sessions.append(create_onnx_session(path))
            rows.append(
                {
                    "model": name,
                    "precision": precision,
                    **tower_columns,
                    "width": tower.config.width,
                    "params": sum(weight.numel() for weight in tower.parameters()),
                    "gmacs": tower.config.count_gmacs(tower.head.shape[1]),
                    "megabytes": sum(file.stat().st_size for file in path.parent.iterdir()) / 1e6,
                }
            )
        latencies_ms = measure_onnx_latency_ms(sessions, repeat_count, batch_size)
    baselines_ms: dict[str, float] = {}
    for row, latency_ms in zip(rows, latencies_ms, strict=True):
        row["ms_per_input"] = latency_ms / batch_size
        row["measured_speedup"] = baselines_ms.setdefault(row["tower"], latency_ms) / latency_ms
    return rows


def main(
    runs: Annotated[list[str] | None, Argument()] = None,
    speedup: Annotated[
        list[float] | None, Option(help="Time the default student at this speed-up. Repeatable.")
    ] = None,
    text_speedup: Annotated[
        list[float] | None, Option(help="Time the text recipe's student at this speed-up. Repeatable.")
    ] = None,
    recipe: Annotated[list[str] | None, Option(help="Time this recipe's student. Repeatable.")] = None,
    bank: Annotated[str | None, Option(help="Whose teacher to time. Default: the first run's, or the newest.")] = None,
    int8: Annotated[bool, Option("--int8", help="Time int8 graphs in place of fp32 ones.")] = False,
    batch_size: int = 1,
    repeats: Annotated[int, Option(help="How often each graph is timed. The median counts.")] = 15,
    output_format: FormatOption = PrintFormat.table,
    home: HomeOption = None,
) -> None:
    towers = load_towers(runs or [], speedup or [], text_speedup or [], recipe or [], bank, home)
    log_info(f"Timing batches of {batch_size} on {create_device_context('cpu', 'fp32').describe_hardware()}.")
    print_rows(measure_towers(towers, "int8" if int8 else "fp32", batch_size, repeats), output_format)


if __name__ == "__main__":
    run(main)
