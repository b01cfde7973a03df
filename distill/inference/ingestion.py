"""`embed` for images: resuming, appending, and dividing a source among jobs and devices.

Each process embeds its range of the source into a log in a work directory beside the output, and lists its rows. The
last job to finish joins the row lists with the log, writes the output, and deletes the work directory.
"""

import shutil
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from loopclip.bank.images import DECODER_VERSION
from loopclip.bank.sources import Record, SourceOptions
from loopclip.bank.sources.checksums import compute_file_checksums
from loopclip.bank.store.reader import open_bank
from loopclip.bank.write.commit import JobShard, refresh_nfs_cache
from loopclip.bank.write.hash_index import HashIndex
from loopclip.bank.write.source_diff import StoredImages
from loopclip.bank.write.source_options import hash_location
from loopclip.distill.inference.embedding_log import EmbeddingLog, EmbeddingLogReader, compute_checksum, truncate_digest
from loopclip.distill.inference.image_pipeline import ImageDecoder, start_image_pipeline
from loopclip.distill.inference.images import InputImages
from loopclip.distill.inference.models import find_export_directory, load_inference_model
from loopclip.distill.inference.output_table import OutputTable, concatenate_rows, merge_rows, select_id_column
from loopclip.distill.runs.layout import BANK_TEACHER_SPEC
from loopclip.evals.embedder import Embedder, get_default_batch_size
from loopclip.runtime.console import Progress, log_info
from loopclip.runtime.device import DeviceContext, check_batch_size, create_device_context
from loopclip.runtime.distributed import DistributedContext, launch_distributed
from loopclip.runtime.output_files import write_output_file
from loopclip.runtime.parallel import iterate_batches
from loopclip.runtime.seeding import hash_json
from loopclip.runtime.workspace import PathLike, acquire_write_lock, write_atomically

FILE_CHUNK_SIZE = 512
SHARD_CHUNK_SIZE = 64  # a record of a shard holds its image's bytes


@dataclass(frozen=True, kw_only=True)
class IngestionRequest:
    """The arguments of `embed` for images."""

    model: PathLike
    data: PathLike
    output_path: Path
    append: bool
    prune: bool
    id_column: str | None
    force: bool
    options: SourceOptions
    bank: PathLike | None
    job: str | None
    batch_size: int | None
    precision: str
    home: PathLike | None


class _ImageModel(NamedTuple):
    name: str
    content_hash: str
    embed_dim: int
    decoder: ImageDecoder
    get_embedder: Callable[[], Embedder]


@launch_distributed
def ingest_images(request: IngestionRequest, *, device: str, devices: int | None) -> Path | None:
    """Run this job of `request` on `devices` processes. Return the output's path, or None if other jobs remain."""
    check_batch_size(request.batch_size)
    job = JobShard.from_job_spec(request.job, DistributedContext())
    device_context = create_device_context(device, request.precision, distributed=True)
    distributed = device_context.distributed
    ingestion = _Ingestion(request, device_context)
    job_lock = acquire_write_lock(
        ingestion.work_directory / "job-{}-{}".format(*job), advice="Wait for it, or choose another --out."
    )
    with job_lock if distributed.is_main_process else nullcontext():
        if distributed.is_main_process:
            ingestion.restart_job(job)
        distributed.barrier()
        rows = ingestion.embed_shard(JobShard.from_job_spec(request.job, distributed))
        _save_rows(rows, ingestion.get_row_list_path(*job, distributed.rank))
        distributed.barrier()
    return ingestion.finish_job(job, distributed.world_size) if distributed.is_main_process else None


class _Ingestion:
    """The source, model and files of `request` in one process."""

    def __init__(self, request: IngestionRequest, device_context: DeviceContext) -> None:
        self.request = request
        self.device_context = device_context
        self.images = InputImages(request.data, request.options)
        sources = self.images.sources.values()
        columns = list(dict.fromkeys(name for source in sources for name in source.columns))
        id_column = select_id_column(columns, request.id_column)
        self.model = _open_image_model(request, device_context)
        path = request.output_path.resolve()
        model_hash = hash_json(self.model.content_hash, self.model.decoder.preprocess.model_dump(mode="json"))
        self.output_table = OutputTable(path, self.model.name, model_hash, self.model.embed_dim, id_column)
        old_rows = self._read_old_rows()
        self.old_checksums = np.zeros(0, np.int64) if old_rows is None else old_rows["checksum"].to_numpy()
        self.source_hash = hash_location(str(request.data))
        self.listing_hash = hash_json([source.fingerprint for source in sources], id_column)
        work_hash = hash_json(model_hash, request.precision, self.source_hash)
        self.work_directory = path.with_name(f".{path.name}.{work_hash}.partial")
        self.log = EmbeddingLog(self.work_directory, self.model.embed_dim)
        if id_column:
            log_info(f"Each row carries the column {id_column!r}. --id-column chooses another, or none.")

    def get_row_list_path(self, *indices: int) -> Path:
        """Return the path for the job's index and count, and the rank, in `indices`. It changes with the source."""
        return self.work_directory / f"{self.listing_hash}-{'-'.join(map(str, indices))}.rows"

    def restart_job(self, job: JobShard) -> None:
        """Mark `job` as unfinished, so that no other job writes the output from an earlier attempt's row list."""
        with acquire_write_lock(self.output_table.path, blocking=True):
            self.get_row_list_path(*job).unlink(missing_ok=True)

    def embed_shard(self, shard: JobShard) -> pa.Table:
        """Log an embedding for each image of `shard` that has none yet, and return the shard's row list."""
        start = self.images.image_count * shard.shard_index // shard.shard_count
        stop = self.images.image_count * (shard.shard_index + 1) // shard.shard_count
        known_checksums = np.concatenate([self.old_checksums, EmbeddingLogReader(self.log).checksums])
        known_index = HashIndex(known_checksums) if len(known_checksums) else None
        checksums = np.zeros(stop - start, np.int64)
        is_skipped = np.zeros(stop - start, bool)
        row_chunks = [_list_rows([], 0, None)]
        pending_indices = deque[int]()  # of the records in the pipeline
        has_shards = any(source.shard_paths for source in self.images.sources.values())
        progress = Progress("embedding", stop - start, "images")

        def iterate_unknown_records() -> Iterator[Record]:
            offset = 0
            records = self.images.iterate_records(start, stop)
            for chunk in iterate_batches(records, SHARD_CHUNK_SIZE if has_shards else FILE_CHUNK_SIZE):
                row_chunks.append(_list_rows(chunk, offset, self.output_table.id_column))
                is_known = np.zeros(len(chunk), bool)
                if known_index:
                    chunk_checksums = _compute_checksums(chunk)
                    checksums[offset : offset + len(chunk)] = chunk_checksums
                    is_known = known_index.find_first_indices(chunk_checksums) >= 0
                    progress.advance(int(is_known.sum()))
                for index in np.flatnonzero(~is_known).tolist():
                    pending_indices.append(offset + index)
                    yield chunk[index]
                offset += len(chunk)

        batch_size = self.request.batch_size or get_default_batch_size(self.model.decoder.device_context)
        unknown_records = iterate_unknown_records()
        computed_count = 0
        stored_count = 0
        with (
            start_image_pipeline(unknown_records, self.model.decoder, self.model.get_embedder, batch_size) as batches,
            progress,
        ):
            for results in batches:
                for result in results:
                    index = pending_indices.popleft()
                    checksums[index] = result.checksum
                    if result.error:
                        is_skipped[index] = True
                        self.images.log_skipped_image(result.key, result.error)
                    computed_count += not (result.is_from_bank or result.error)
                    stored_count += result.is_from_bank
                embeddings = {result.checksum: result.embedding for result in results if result.embedding is not None}
                if embeddings:
                    self.log.append_embeddings(list(embeddings), np.stack(list(embeddings.values())))
                progress.advance(len(results))
        reused_count = stop - start - computed_count - stored_count - int(is_skipped.sum())
        self._log_counts(computed_count, stored_count, reused_count)

        rows = concatenate_rows(row_chunks)
        indices = rows["image_index"].to_numpy()
        rows = rows.append_column("checksum", pa.array(checksums[indices], mask=is_skipped[indices]))
        return rows.drop_columns("image_index").append_column("source_hash", pa.repeat(self.source_hash, len(rows)))

    def finish_job(self, job: JobShard, world_size: int) -> Path | None:
        """Record `job` as finished. If it is the last one, write the output and return its path."""
        with acquire_write_lock(self.output_table.path, blocking=True):
            refresh_nfs_cache(self.work_directory)
            rank_paths = [self.get_row_list_path(*job, rank) for rank in range(world_size)]
            _save_rows(_load_rows(rank_paths), self.get_row_list_path(*job))
            job_paths = [self.get_row_list_path(index, job.shard_count) for index in range(job.shard_count)]
            missing_indices = [index for index, path in enumerate(job_paths) if not path.exists()]
            if missing_indices:
                log_info(
                    f"This job is done, and {len(missing_indices):,} remain, such as "
                    f"--job {missing_indices[0]}/{job.shard_count}. The last one writes {self.request.output_path}."
                )
                return None
            self._write_output(_load_rows(job_paths))
            shutil.rmtree(self.work_directory)
        return self.request.output_path

    def _read_old_rows(self) -> pa.Table | None:
        return self.output_table.read_rows() if self.request.append and self.output_table.path.exists() else None

    def _log_counts(self, *local_counts: int) -> None:
        counts = torch.tensor(local_counts)
        self.device_context.distributed.all_reduce_sum([counts])
        computed_count, stored_count, reused_count = counts.tolist()
        if stored_count or reused_count:
            log_info(
                f"The model embedded {computed_count:,} images. {reused_count:,} were embedded earlier, and "
                f"{stored_count:,} were read from the bank."
            )

    def _write_output(self, source_rows: pa.Table) -> None:
        request = self.request
        skipped_keys = source_rows["key"].filter(source_rows["checksum"].is_null())
        self.images.check_skipped_count(pc.count_distinct(skipped_keys).as_py())
        old_rows = self._read_old_rows()  # again, since another source may have been appended meanwhile
        if old_rows is None:
            rows = source_rows.filter(source_rows["checksum"].is_valid())
        else:
            rows = merge_rows(old_rows, source_rows, request.prune, request.force)
            if rows.equals(old_rows):
                return
            self.output_table.copy_embeddings(self.log)
        with write_output_file(
            self.output_table.path, "embed", request.force or old_rows is not None
        ) as temporary_path:
            self.output_table.write_rows(temporary_path, rows, EmbeddingLogReader(self.log).read_embeddings)


def _open_image_model(request: IngestionRequest, device_context: DeviceContext) -> _ImageModel:
    """Load the model of `request`. A bank's teacher is loaded only once an image turns out not to be in the bank."""
    if request.model != BANK_TEACHER_SPEC or find_export_directory(request.model, request.home):
        loaded = load_inference_model(
            request.model, ["vision"], device_context, request.bank, request.home, hash_teacher=True
        )
        decoder = ImageDecoder(
            loaded.embedder.preprocess, loaded.embedder.device_context
        )  # the CPU's for an ONNX export
        return _ImageModel(loaded.name, loaded.content_hash, loaded.embed_dim, decoder, lambda: loaded.embedder)
    bank = open_bank(request.bank, request.home)
    teacher = bank.teacher

    @cache
    def load_embedder() -> Embedder:
        return load_inference_model(request.model, ["vision"], device_context, bank.root, request.home).embedder

    has_current_decoder = bank.manifest.srgb and bank.manifest.decoder_version == DECODER_VERSION
    decoder = ImageDecoder(teacher.preprocess, device_context, StoredImages(bank) if has_current_decoder else None)
    content_hash = teacher.weights_sha256 or bank.content_hash
    return _ImageModel(teacher.name, content_hash, teacher.embed_dim, decoder, load_embedder)


def _list_rows(records: list[Record], first_index: int, id_column: str | None) -> pa.Table:
    """Return the `key`, `id` and `image_index` of a row for each distinct id of each of `records`."""
    keys = []
    ids = []
    image_indices = []
    for image_index, record in enumerate(records, first_index):
        table_rows = (record.columns, *record.other_rows)
        for row_id in dict.fromkeys(row.get(id_column) for row in table_rows) if id_column else [None]:
            keys.append(record.key)
            ids.append(row_id)
            image_indices.append(image_index)
    columns = {
        "key": pa.array(keys, pa.string()),
        "id": pa.array(ids),
        "image_index": pa.array(image_indices, pa.int64()),
    }
    return pa.table(columns)


def _compute_checksums(records: list[Record]) -> np.ndarray:
    """Return the checksum of each of `records`. A file is read only if it changed since it was last hashed."""
    digests = iter(compute_file_checksums([record.image for record in records if not isinstance(record.image, bytes)]))
    checksums = (
        compute_checksum(record.image) if isinstance(record.image, bytes) else truncate_digest(next(digests))
        for record in records
    )
    return np.fromiter(checksums, np.int64, len(records))


def _save_rows(rows: pa.Table, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        pq.write_table(rows, temporary_path, write_page_checksum=True)


def _load_rows(paths: list[Path]) -> pa.Table:
    return concatenate_rows([pq.ParquetFile(path, page_checksum_verification=True).read() for path in paths])
