"""An export's model card, rendered from card.md with its run's ledger and the measurements taken at export."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from loopclip.bank.teachers.base import Teacher
from loopclip.distill.export.metadata import ExportMetadata
from loopclip.distill.export.siglip_padding import needs_padding
from loopclip.distill.export.verification import ExportMeasurements
from loopclip.distill.runs.loading import LoadedModel
from loopclip.distill.runs.saved_run import SavedRun
from loopclip.distill.train.size import build_size_table
from loopclip.evals.embedder import Embedder
from loopclip.ledgers.summary import build_score_table, format_score_summary
from loopclip.ledgers.writer import read_ledger_rows
from loopclip.runtime.console import format_cell
from loopclip.runtime.sql import Row
from loopclip.runtime.workspace import Workspace

MODEL_CARD_FILENAME = "README.md"
WEIGHTS_SUFFIXES = (".safetensors", ".onnx", ".data")


def render_model_card(
    loaded: LoadedModel, metadata: ExportMetadata, directory: Path, exported: Embedder, measurements: ExportMeasurements
) -> str:
    """Return the Markdown card for the export of `loaded` in `directory`, which `exported` was loaded from."""
    run = loaded.run
    assert run is not None
    workspace = Workspace(run.workspace_directory)
    ledger_rows = read_ledger_rows(workspace.get_ledger_path(run.run_directory.name))
    eval_rows = _select_latest_evaluations(ledger_rows, run)
    adaptation_rows = [
        row
        for adaptation_directory in loaded.adaptation_directories
        for row in read_ledger_rows(workspace.get_ledger_path(adaptation_directory.name))
        if row["kind"] == "adapt"
    ]
    size_rows = build_size_table(metadata.shape if metadata.text_run else run.run_config.shape, loaded.teacher)
    weights_paths = sorted(path for path in directory.rglob("*") if path.suffix in WEIGHTS_SUFFIXES)
    environment = Environment(
        loader=PackageLoader("loopclip.distill.export", "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"format_cell": format_cell, "format_code": _format_code, "format_count": _format_count}
    return environment.get_template("card.md").render(
        export=metadata,
        is_text_run=loaded.name == metadata.text_run,  # its sections follow those of the image run
        preprocess=metadata.shape.vision.preprocess,
        measurements=measurements,
        run_config=run.run_config,
        step=run.step,
        teacher=loaded.teacher,
        size_rows=[row for row in size_rows if row["tower"] in metadata.towers],
        # open_clip and transformers exports load as teachers, which count their own parameters and GMACs.
        unrolled=exported.model.build_info(loaded.name, None) if isinstance(exported.model, Teacher) else None,
        is_padded=metadata.format == "transformers" and needs_padding(loaded.embedder.model.visual),
        megabytes={path.relative_to(directory).as_posix(): path.stat().st_size / 1e6 for path in weights_paths},
        source_names=loaded.get_source_names(),
        start_row=next((row for row in ledger_rows if row["kind"] == "start"), None),
        end_row=next((row for row in ledger_rows if row["kind"] == "end"), None),
        eval_step=eval_rows[0]["step"] if eval_rows else None,
        score_rows=build_score_table(eval_rows),
        verdicts=[format_score_summary(row | {"dataset": _format_code(row["dataset"])}) for row in eval_rows],
        adaptation_rows=adaptation_rows,
    )


def _select_latest_evaluations(ledger_rows: list[Row], run: SavedRun) -> list[Row]:
    """Return the latest row of each data set at the last evaluated step of `run`, from training or a later `eval`."""
    shape = run.run_config.shape
    # `eval --loops` scores another model than the trained one.
    loop_count = shape.trained_towers[0].layout.max_loop_count
    rows = [
        row
        for row in ledger_rows
        if row["kind"] == "eval"
        or (row["kind"] == "eval_only" and row["loops"] == loop_count and not row.get("schedule_changed"))
    ]
    last_step = max((row["step"] for row in rows if row["step"] <= run.step), default=None)
    return list({row["dataset"]: row for row in rows if row["step"] == last_step}.values())


def _format_count(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def _format_code(value: object) -> str:
    """Format `value` as inline code that is safe inside a Markdown table."""
    return f"`{format_cell(value).replace('`', '').replace('|', '/')}`"
