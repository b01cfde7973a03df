"""`compare`: measure how many of the teacher's search results a student keeps, on the user's own index."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from loopclip.bank.query import connect_to_bank
from loopclip.bank.sources import SourceOptions
from loopclip.bank.sources.records import Record
from loopclip.bank.store.manifest import HOLDOUT
from loopclip.bank.teachers.loading import load_stored_teacher
from loopclip.distill.export.loading import load_export
from loopclip.distill.export.metadata import ExportMetadata
from loopclip.distill.inference.images import InputImages
from loopclip.distill.inference.models import find_export_directory
from loopclip.distill.runs.loading import LoadedModel, load_model
from loopclip.distill.train.decontamination import filter_unseen_queries, read_queries
from loopclip.evals.compare.catalog import Catalog
from loopclip.evals.compare.comparison import (
    build_image_queries,
    build_recall_rows,
    build_text_queries,
    check_index_space,
)
from loopclip.evals.compare.index_checks import INDEX_ADVICE
from loopclip.evals.compare.index_file import IndexFile
from loopclip.evals.compare.page import render_page
from loopclip.evals.compare.search import QueryEmbeddings, StudentItems, search_indexes
from loopclip.evals.contamination import TrainingImageIndex
from loopclip.evals.embedder import Embedder
from loopclip.runtime.console import Progress, log_info
from loopclip.runtime.device import DeviceContext, create_device_context
from loopclip.runtime.errors import UserError
from loopclip.runtime.output_files import check_output_path, write_output_file
from loopclip.runtime.sql import Row
from loopclip.runtime.workspace import PathLike, Workspace

MAX_K = 1000
MAX_TEXT_QUERIES = 10_000
HOLDOUT_KEYS_SQL = f"SELECT key, row FROM samples WHERE split = '{HOLDOUT}' ORDER BY row"


class _ComparedModel(NamedTuple):
    name: str
    embedder: Embedder
    embed_dim: int
    has_image_tower: bool  # one that may differ from the teacher's
    has_trained_image_tower: bool  # false for a teacher, and for a text run's export of the teacher's tower
    origin: LoadedModel | None  # the model itself or, for an export, its run if the workspace has it
    text_origin: LoadedModel | None  # likewise for its text tower, if it has one


def compare(
    model: PathLike,
    *,
    index: PathLike,
    data: PathLike | None = None,
    queries: PathLike | None = None,
    k: int | Sequence[int] = (1, 10),
    teacher: str | None = None,
    embedding_column: str | None = None,
    key_column: str | None = None,
    out: PathLike | None = None,
    force: bool = False,
    options: SourceOptions | None = None,
    bank: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    home: PathLike | None = None,
) -> list[Row]:
    """Return `model`'s recall of the teacher's first `k` results in `index`, a Parquet file of teacher embeddings.

    There is a row for each kind of query, index and k. `data` holds images of the index (default: the run's hold-out),
    and `queries` is a file of search texts, one a line. `teacher` is needed only for an export whose run is gone.
    A page with the worst queries is written to `out` (default: compare.html in the workspace).
    """
    k_values = sorted({k} if isinstance(k, int) else set(k))
    if not k_values or k_values[0] < 1 or k_values[-1] > MAX_K:
        raise UserError(f"--k is {k_values}. It takes counts from 1 to {MAX_K:,}.")
    texts = read_queries(queries)
    if len(texts) > MAX_TEXT_QUERIES:
        raise UserError(f"--queries has {len(texts):,} texts, and the limit is {MAX_TEXT_QUERIES:,}. Give a sample.")
    page_path = Workspace(home).directory / "compare.html" if out is None else Path(out).expanduser()
    if page_path.suffix != ".html":
        raise UserError(f"--out {page_path} must end in .html.")
    check_output_path(page_path, "compare", force)
    device_context = create_device_context(device, precision)
    student = _load_compared_model(model, device_context, bank, home, needs_text=bool(texts))
    index_file = IndexFile(index, student.embed_dim, embedding_column, key_column)
    if index_file.model_name == student.name and student.has_trained_image_tower:
        raise UserError(f"{student.name} itself embedded --index {index}. {INDEX_ADVICE}")
    texts = _exclude_training_texts(texts, student)
    teacher_embedder = _load_teacher(teacher, student, device_context, bank, home)
    if texts and not (teacher_embedder and teacher_embedder.tokenizer):
        raise UserError(
            "--queries needs the teacher's text tower. If the teacher has one, name it: --teacher laion2b, for example."
        )
    iterate_records = _open_holdout(student) if data is None else _open_source(data, options or SourceOptions())
    catalog = Catalog(iterate_records, index_file)
    has_image_queries = student.has_image_tower and bool(len(catalog.keys))
    if not (texts or has_image_queries):
        fix = "--data SRC, --queries FILE or both" if student.has_image_tower else "--queries FILE for its text tower"
        raise UserError(f"There is nothing to search with {student.name}. Give {fix}.")
    if student.has_image_tower:
        _report_coverage(catalog, index_file, is_holdout=data is None, has_teacher=teacher_embedder is not None)
    if teacher_embedder and not (has_image_queries and len(catalog.indexed_rows)):
        check_index_space(index_file, teacher_embedder)

    query_sets = [build_text_queries(texts, student.embedder, teacher_embedder)] if texts and teacher_embedder else []
    page_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=page_path.parent) as file:  # the system's temporary directory may be in memory
        items = StudentItems(file, catalog.indexed_rows, student.embed_dim)
        if has_image_queries:
            training_images = student.origin.get_training_images() if student.origin else TrainingImageIndex()
            image_queries = catalog.embed_items(student.embedder, items, training_images, teacher_embedder is not None)
            query_sets.append(build_image_queries(image_queries, catalog, index_file, teacher_embedder))
        fields = zip(*(query_set.embeddings for query_set in query_sets), strict=True)
        all_queries = QueryEmbeddings(*map(torch.cat, fields))
        results = search_indexes(all_queries, _track_rows(index_file), items, k_values[-1], device_context.device)
    skipped_count = index_file.row_count - results.by_index["teacher"].item_count
    if skipped_count:
        log_info(f"Left out {skipped_count:,} rows of the index whose embedding is null, zero or not finite.")
    rows = build_recall_rows(query_sets, results, k_values)
    page = render_page(student.name, index_file, catalog, query_sets, results, rows)
    with write_output_file(page_path, "compare", force) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
    log_info(f"The worst queries are in {page_path}")
    return rows


def _load_compared_model(
    model: PathLike, device_context: DeviceContext, bank: PathLike | None, home: PathLike | None, needs_text: bool
) -> _ComparedModel:
    export_directory = find_export_directory(model, home)
    if export_directory is None:
        loaded = load_model(model, device_context, bank, home, hash_teacher=False, load_frozen_text=needs_text)
        shape = loaded.config or loaded.teacher
        is_frozen = bool(loaded.config and loaded.config.frozen_vision and not loaded.adaptation_directories)
        return _ComparedModel(
            name=loaded.name,
            embedder=loaded.embedder,
            embed_dim=shape.embed_dim,
            has_image_tower=not is_frozen,
            has_trained_image_tower=not is_frozen and bool(loaded.run or loaded.adaptation_directories),
            origin=loaded,
            text_origin=loaded,
        )
    metadata = ExportMetadata.read(export_directory)

    def load_exported_run(run_name: str, run_bank: PathLike | None) -> LoadedModel | None:
        """Return None if the workspace lacks `run_name`, or has another teacher's student under that name."""
        if not (Workspace(home).runs_directory / run_name).is_dir():
            return None
        run = load_model(run_name, device_context, run_bank, home, load_frozen_text=False)
        return run if metadata.teacher_sha256 in (None, run.teacher.weights_sha256 or "") else None

    origin = load_exported_run(metadata.run, bank)
    text_origin = None
    if needs_text and "text" in metadata.towers:
        text_origin = load_exported_run(metadata.text_run, None) if metadata.text_run else origin
    has_image_tower = "vision" in metadata.towers
    return _ComparedModel(
        name=metadata.run,
        embedder=load_export(export_directory, metadata, device_context),
        embed_dim=metadata.shape.embed_dim,
        has_image_tower=has_image_tower,
        has_trained_image_tower=has_image_tower and not metadata.shape.frozen_vision,
        origin=origin,
        text_origin=text_origin,
    )


def _exclude_training_texts(texts: tuple[str, ...], student: _ComparedModel) -> tuple[str, ...]:
    """Return the `texts` that the text tower of `student` did not train on. Raise UserError if none remains."""
    origin = student.text_origin
    if not (texts and origin and origin.run):
        return texts
    training_text_ids = origin.run.provenance.load_training_text_ids()
    unseen_texts = filter_unseen_queries(texts, training_text_ids, origin.embedder.tokenizer)
    if not unseen_texts:
        raise UserError(f"{origin.name} trained on every line of --queries, so a recall would mislead. Give others.")
    return tuple(unseen_texts)


def _load_teacher(
    spec: str | None,
    student: _ComparedModel,
    device_context: DeviceContext,
    bank: PathLike | None,
    home: PathLike | None,
) -> Embedder | None:
    """Load the teacher that `spec` names, or else the one in the run of `student`. Return None if there is neither."""
    origin = student.origin
    if spec is not None:
        loaded = load_model(spec, device_context, bank, home, hash_teacher=False)
        info, embedder = loaded.teacher, loaded.embedder
    elif origin and origin.run:
        info = origin.teacher
        teacher = load_stored_teacher(origin.run.get_teacher_root(), info)
        teacher.model.to(device_context.device)
        embedder = Embedder(teacher, info.preprocess, device_context, teacher.tokenizer)
    else:
        return None
    if info.embed_dim != student.embed_dim:
        raise UserError(
            f"{student.name} has embeddings of {student.embed_dim} values, and the teacher {info.name} has "
            f"{info.embed_dim}, so they cannot share an index."
        )
    return embedder


def _open_source(data: PathLike, options: SourceOptions) -> Callable[[], Iterator[Record]]:
    """Return a function that yields the records of `data`, with the keys that `embed` gives them."""
    images = InputImages(data, options)
    return partial(images.iterate_records, 0, images.image_count)


def _open_holdout(student: _ComparedModel) -> Callable[[], Iterator[Record]]:
    """Return a function that yields the hold-out of `student`'s bank, or nothing if that bank is unavailable."""
    bank = student.origin.try_open_bank() if student.origin else None

    def iterate_records() -> Iterator[Record]:
        if bank is None:
            return
        with connect_to_bank(bank, HOLDOUT_KEYS_SQL) as connection:
            keys_and_rows = connection.execute(HOLDOUT_KEYS_SQL).fetchall()
        for key, row in keys_and_rows:
            yield Record(key, bank.read_encoded_images(np.array([row]))[0])

    return iterate_records


def _report_coverage(catalog: Catalog, index: IndexFile, is_holdout: bool, has_teacher: bool) -> None:
    """Log how much of `index` has an image in `catalog`. Raise UserError if no image can be a query."""
    origin = "the run's hold-out" if is_holdout else "--data"
    matched_count = len(catalog.indexed_rows)
    if matched_count == index.row_count:
        return
    if matched_count:
        log_info(
            f"{matched_count:,} of the index's {index.row_count:,} rows have an image in {origin}. "
            "The student's index and the mixed one hold only those."
        )
    elif is_holdout:
        log_info(
            "Only the teacher's index is searched. For the student's and a mixed one, give its images: --data SRC."
        )
    else:
        index_key = index.read_keys(catalog.key_column)[0].as_py() if catalog.key_column else None
        cause = (
            f"No key of --data, such as {catalog.keys[0].as_py()!r}, matches one of the index, such as {index_key!r}."
        )
        if not has_teacher:
            raise UserError(f"{cause} To search with other images, name the teacher: --teacher laion2b, for example.")
        log_info(f"{cause} Its images are only queries, and only the teacher's index is searched.")


def _track_rows(index: IndexFile) -> Iterator[torch.Tensor]:
    with Progress("searching", index.row_count, "rows") as progress:
        for batch in index.iterate_embeddings():
            yield batch
            progress.advance(len(batch))
