"""`export`: write one format with its tokenizer and model card, and keep it only if it matches the student."""

from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np

from loopclip.bank.store.manifest import HOLDOUT
from loopclip.distill.export.loading import create_onnx_session, load_export
from loopclip.distill.export.metadata import (
    METADATA_FILENAME,
    ONNX_FORMATS,
    ExportFormat,
    ExportMetadata,
    ExportPrecision,
    TowerName,
)
from loopclip.distill.export.model_card import MODEL_CARD_FILENAME, render_model_card
from loopclip.distill.export.tower_pair import join_runs
from loopclip.distill.export.verification import (
    ExportMeasurements,
    QuantizationReport,
    compute_min_cosine,
    measure_onnx_latency_ms,
    measure_quantization_on_images,
    measure_quantization_on_texts,
)
from loopclip.distill.runs.loading import LoadedModel, load_model
from loopclip.distill.train.decontamination import (
    filter_holdout_texts,
    filter_unseen_queries,
    find_seen_rows,
    read_queries,
)
from loopclip.evals.embedder import Embedder
from loopclip.runtime.console import log_info
from loopclip.runtime.device import create_device_context
from loopclip.runtime.errors import UserError, import_extra, wrap_write_errors
from loopclip.runtime.output_files import OUTPUT_HASHES_FILENAME, check_output_path, write_output_directory
from loopclip.runtime.workspace import PathLike

MIN_COSINE = {"fp32": 0.9999, "fp16": 0.999, "int8": 0.9}  # between the export's embeddings and the student's
LATENCY_ROUND_COUNT = 10


def export(
    run: PathLike,
    *,
    out: PathLike,
    format: str = "safetensors",
    towers: str = "both",
    text_run: PathLike | None = None,
    int8: bool = False,
    fp16: bool = False,
    queries: PathLike | None = None,
    force: bool = False,
    bank: PathLike | None = None,
    home: PathLike | None = None,
) -> Path:
    """Write `run`, a run or an adaptation of one, into the directory `out`, and return that directory.

    `format` is safetensors, open_clip, transformers, onnx, hub_onnx or immich, and `towers` is both, vision or text.
    `text_run` is a run of the same teacher whose text tower is exported with the image tower of `run`.
    `queries` is a file of search texts, one a line, on which to measure the accuracy that `int8` or `fp16` loses.
    """
    output_directory = Path(out).expanduser()
    precision = _resolve_precision(format, int8, fp16)
    if towers not in ("both", *get_args(TowerName)):
        raise UserError(f"Unknown --towers {towers!r}. Use both, vision or text.")
    if queries is not None and precision == "fp32":
        raise UserError("--queries measures what --int8 or --fp16 costs. Add one of them, or leave it out.")
    if text_run is not None and towers != "both":
        raise UserError(f"--text-run exports two towers, and --towers {towers} only one. Leave out one of them.")
    _check_output_directory(output_directory, force)
    query_texts = read_queries(queries)
    device_context = create_device_context("cpu", "fp32")
    loaded = load_model(run, device_context, bank, home, load_frozen_text=text_run is None)
    text_model = None
    if text_run is not None:
        text_model = load_model(text_run, device_context, None, home, load_frozen_text=False)
        loaded = join_runs(loaded, text_model)
    if query_texts:
        loaded.require_text_tower()
    metadata = _build_metadata(loaded, text_model, format, towers, precision)
    if not force:
        _check_existing_towers(output_directory, metadata)
    loaded.embedder.model.requires_grad_(False)
    with write_output_directory(output_directory, "export", force, delete_stale=True) as staging_directory:
        (staging_directory / METADATA_FILENAME).write_text(metadata.model_dump_json(indent=1), encoding="utf-8")
        with wrap_write_errors(output_directory):
            _write_format(loaded, metadata, staging_directory)
        exported = load_export(staging_directory, metadata, loaded.embedder.device_context)
        measurements = _verify_export(loaded, metadata, exported)
        if precision != "fp32":
            measurements.quantization = _measure_quantization(loaded, text_model, metadata, exported, query_texts)
        if precision == "int8":
            measurements.latency = _measure_int8_latency(loaded, metadata, exported)
        model_card = render_model_card(loaded, metadata, staging_directory, exported, measurements)
        if text_model:
            model_card += render_model_card(text_model, metadata, staging_directory, exported, measurements)
        (staging_directory / MODEL_CARD_FILENAME).write_text(model_card, encoding="utf-8")
    return output_directory


def _resolve_precision(format: str, int8: bool, fp16: bool) -> ExportPrecision:
    """Check that `format` exists, is installed and supports the precision that `int8` and `fp16` select."""
    if format not in get_args(ExportFormat):
        raise UserError(f"Unknown --format {format!r}. Use one of {', '.join(get_args(ExportFormat))}.")
    if int8 and fp16:
        raise UserError("--int8 and --fp16 exclude each other. Choose one.")
    if int8 and format not in ONNX_FORMATS:
        raise UserError(f"--format {format} does not support --int8. Add --format onnx, or use --fp16.")
    if format in ONNX_FORMATS:
        for module in ("onnx", "onnxruntime", "onnxscript"):
            import_extra(module, "onnx")
    return "int8" if int8 else "fp16" if fp16 else "fp32"


def _check_output_directory(output_directory: Path, force: bool) -> None:
    if output_directory.is_file():
        raise UserError(f"--out {output_directory} is a file, not a directory. Choose another.")
    is_export = any((output_directory / name).exists() for name in (METADATA_FILENAME, OUTPUT_HASHES_FILENAME))
    if not force and not is_export and any(output_directory.glob("[!.]*")):
        raise UserError(f"{output_directory} holds other files. Give --out a new or empty directory, or add --force.")
    for name in (METADATA_FILENAME, MODEL_CARD_FILENAME):
        check_output_path(output_directory / name, "export", force)


def _check_existing_towers(output_directory: Path, metadata: ExportMetadata) -> None:
    """Refuse to replace an export in `output_directory` that has a tower which `metadata` lacks."""
    if not (output_directory / METADATA_FILENAME).exists():
        return
    existing = ExportMetadata.read(output_directory)
    for tower in existing.towers:
        if tower not in metadata.towers:
            raise UserError(
                f"{output_directory} holds the {tower} tower of {existing.run}, which this export would delete. Choose "
                "another --out, export both towers with --towers both or, to delete it, add --force."
            )


def _build_metadata(
    loaded: LoadedModel, text_model: LoadedModel | None, format: str, towers: str, precision: ExportPrecision
) -> ExportMetadata:
    if loaded.run is None or loaded.config is None:
        raise UserError(f"{loaded.name} is not a student. Export takes a run of `distill`, or an adaptation of one.")
    if towers == "text":
        loaded.require_text_tower()
    student = loaded.embedder.model
    available_towers = ["vision", "text"] if loaded.embedder.tokenizer else ["vision"]
    return ExportMetadata.model_validate(
        {
            "format": format,
            "run": loaded.name,
            "text_run": text_model.name if text_model else None,
            "identity": loaded.content_hash,
            "teacher_sha256": loaded.teacher.weights_sha256 or "",
            "towers": available_towers if towers == "both" else [towers],
            "precision": precision,
            "logit_scale": student.logit_scale.exp().item(),
            "logit_bias": None if student.logit_bias is None else student.logit_bias.item(),
            "template": loaded.template,
            "shape": loaded.config,
        }
    )


def _write_format(loaded: LoadedModel, metadata: ExportMetadata, directory: Path) -> None:
    """Write the files of `metadata.format`. Writers are imported lazily: their libraries are slow or optional."""
    if metadata.format == "onnx":
        from loopclip.distill.export.to_onnx import write_onnx as write_files
    elif metadata.format == "hub_onnx":
        from loopclip.distill.export.to_hub_onnx import write_hub_onnx as write_files
    elif metadata.format == "immich":
        from loopclip.distill.export.to_immich import write_immich as write_files
    elif metadata.format == "transformers":
        from loopclip.distill.export.to_transformers import write_transformers as write_files
    elif metadata.format == "open_clip":
        from loopclip.distill.export.to_open_clip import write_open_clip as write_files
    else:
        from loopclip.distill.export.to_safetensors import write_safetensors as write_files
    write_files(loaded, metadata, directory)


def _verify_export(loaded: LoadedModel, metadata: ExportMetadata, exported: Embedder) -> ExportMeasurements:
    """Raise `UserError` unless `exported` matches `loaded`."""
    precision = metadata.precision
    min_cosine = compute_min_cosine(loaded.embedder, exported, metadata.towers)
    if not min_cosine >= MIN_COSINE[precision]:  # true for NaN too
        advice = "Use another --format." if precision == "fp32" else f"Leave out --{precision}."
        raise UserError(
            f"The export differs from {loaded.name}: cosine {min_cosine:.5f}, below {MIN_COSINE[precision]}. {advice}"
        )
    log_info(f"On random images and test texts, the lowest cosine with the trained model is {min_cosine:.6f}.")
    return ExportMeasurements(min_cosine=min_cosine)


def _measure_int8_latency(loaded: LoadedModel, metadata: ExportMetadata, exported: Embedder) -> str:
    """Time each tower of the int8 model `exported` beside its fp32 graph, and describe the result."""
    from loopclip.distill.export.to_onnx import build_export_graph

    descriptions = []
    for tower in metadata.towers:
        fp32_session = create_onnx_session(build_export_graph(loaded, tower, "fp32").SerializeToString())
        sessions = [fp32_session, exported.model.get_session(tower)]
        fp32_ms, int8_ms = measure_onnx_latency_ms(sessions, LATENCY_ROUND_COUNT)
        subject = "One image" if tower == "vision" else "One text"
        descriptions.append(f"{subject} took {int8_ms:.1f} ms in int8 and {fp32_ms:.1f} ms in fp32")
    description = f"{'. '.join(descriptions)}, on {exported.device_context.describe_hardware()}."
    log_info(description)
    return description


def _measure_quantization(
    loaded: LoadedModel,
    text_model: LoadedModel | None,
    metadata: ExportMetadata,
    exported: Embedder,
    queries: Sequence[str],
) -> QuantizationReport | None:
    """Compare `exported` with `loaded` on the hold-out of the run's bank. Return None if there is none to use."""
    bank = loaded.try_open_bank()
    failure_message = f"What {metadata.precision} costs was not measured"
    if bank is None:
        log_info(f"{failure_message}: that needs the hold-out of the run's bank (--bank).")
        return None
    text_run = (text_model or loaded).run
    assert text_run is not None
    # An ancestor may have trained on this bank's hold-out.
    holdout_rows = bank.get_split_rows(HOLDOUT)
    is_unseen = ~np.isin(holdout_rows, find_seen_rows(bank, holdout_rows, loaded.get_training_images()))
    training_text_ids = text_run.provenance.load_training_text_ids()
    holdout_texts = filter_holdout_texts(bank, training_text_ids, loaded.embedder.tokenizer)
    queries = filter_unseen_queries(queries, training_text_ids, loaded.embedder.tokenizer)
    towers = metadata.towers
    has_texts = bool(bank.text_parts and (holdout_texts or queries))
    prefers_texts = not is_unseen.any() or (towers == ("text",) and not queries)
    if has_texts and "text" in towers and prefers_texts:
        report = measure_quantization_on_texts(loaded.embedder, holdout_texts, exported, queries)
    elif is_unseen.any():
        report = measure_quantization_on_images(loaded, bank, exported, towers, queries, is_unseen)
    else:
        log_info(f"{failure_message}: the bank holds out nothing that is new to the run.")
        return None
    changes = [f"{name} {before:.3f} -> {after:.3f}" for name, (before, after) in report.scores.items()]
    changes += [f"mean {tower} cosine {cosine:.4f}" for tower, cosine in report.cosines.items()]
    log_info(f"From fp32 to {metadata.precision}, on {report.measured_on}: {', '.join(changes)}.")
    if "text" in towers and "text" not in report.cosines:
        log_info("The hold-out has no texts, so the text tower's loss was not measured. Add --queries FILE.")
    return report
