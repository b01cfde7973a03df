"""Writing the Zarr arrays and Parquet tables of a part: its samples, their features, or a source's dead links."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from loopclip.bank.images import UnreadableImageError
from loopclip.bank.sources import Record, Source
from loopclip.bank.store.arrays import ArrayWriter
from loopclip.bank.store.manifest import Part, SourceEntry, sync_and_checksum
from loopclip.bank.store.tables import (
    TABLE_SCHEMAS,
    VIEW_COLUMNS,
    build_source_columns,
    to_vector_column,
    write_row_groups,
    write_table,
)
from loopclip.bank.write.preprocessing import (
    ImageViews,
    PreparedRecord,
    PreparedSample,
    PreprocessingResult,
    UnchangedSample,
)
from loopclip.runtime.parallel import iterate_batches

IMAGE_CHUNK_SIZE = 32
DEAD_LINK_CHUNK_SIZE = 65_536
MAX_BUFFERED_BYTES = 16 * 2**20
NO_CAPTION = "no caption: the image is kept without one"


class ViewPartWriter:
    """Writes the part `name`, with one array for each of `view_indices` and each kind of feature.

    With `group`, the arrays join those of that earlier part. Memory does not grow with the number of views.
    """

    def __init__(
        self, output_directory: Path, name: str, embed_dim: int, view_indices: range, group: str | None = None
    ) -> None:
        self._arrays = ArrayWriter(output_directory, group or name, is_new_group=group is None)
        self._output_directory = output_directory
        self._name = name
        self._embed_dim = embed_dim
        self._view_indices = view_indices
        self._keys: list[str] = []
        self._batch: list[ImageViews] = []
        # Appending each small batch by itself would open hundreds of files.
        self._buffers = defaultdict[str, list[np.ndarray]](list)
        self._buffered_bytes = 0

    def start_batch(self, pickled_chunks: list[np.ndarray]) -> None:
        """Add the records of `pickled_chunks`, which this process's workers wrote. Their features follow."""
        self._batch = self._add_records([record for chunk in pickled_chunks for record in pickle.loads(chunk.data)])
        self._keys += [image.key for image in self._batch]
        if self._batch:
            params = np.stack([image.params for image in self._batch], 1)
            for view_index, view_params in zip(self._view_indices, params, strict=True):
                self._append_rows(f"view{view_index}_params", view_params)

    def add_view_features(self, view: int, image_indices: np.ndarray, features: Mapping[str, np.ndarray]) -> None:
        """Add `features`, by kind, of `view_indices[view]` of the batch's `image_indices`. The others' are known."""
        known_features = {
            index: image.known_features[view]
            for index, image in enumerate(self._batch)
            if view < len(image.known_features)
        }
        first_rows: Mapping[str, np.ndarray] = {kind: values[0] for kind, values in features.items()}
        if not features:
            first_rows = next(iter(known_features.values()), {})
        for kind, first_row in first_rows.items():
            rows = np.empty((len(self._batch), *first_row.shape), np.float16)
            if features:
                rows[image_indices] = features[kind]
            for index, image_features in known_features.items():
                rows[index] = image_features[kind]
            self._append_rows(f"view{self._view_indices[view]}_{kind}", rows)

    def finalize_part(self) -> Part:
        """Write the remaining files, and return the part."""
        paths = self._write_view_tables() + self._arrays.close()
        return Part(name=self._name, files=sync_and_checksum(self._output_directory, paths))

    def _add_records(self, records: list[Any]) -> list[ImageViews]:
        """Return the views of those `records` that get features."""
        return records

    def _append_rows(self, array_name: str, rows: np.ndarray) -> None:
        self._buffers[array_name].append(rows)
        self._buffered_bytes += rows.nbytes
        if self._buffered_bytes >= MAX_BUFFERED_BYTES:
            self._flush_buffers()

    def _flush_buffers(self) -> None:
        for array_name, buffer in self._buffers.items():
            self._arrays.append(array_name, np.concatenate(buffer))
        self._buffers.clear()
        self._buffered_bytes = 0

    def _write_view_tables(self) -> list[Path]:
        """Write `views` and `image_embeddings`, with one row group for each view index."""
        self._flush_buffers()
        no_params = np.zeros((0, len(VIEW_COLUMNS)), np.float32)
        no_embeddings = np.zeros((0, self._embed_dim), np.float16)
        return [
            self._write_view_table("views", "params", no_params, _make_view_columns),
            self._write_view_table("image_embeddings", "pooled", no_embeddings, _make_embedding_column),
        ]

    def _write_view_table(
        self,
        table_name: str,
        kind: str,
        empty_values: np.ndarray,
        make_columns: Callable[[np.ndarray], dict[str, pa.Array]],
    ) -> Path:
        value_types = {name: column.type for name, column in make_columns(empty_values).items()}
        schema = pa.schema(TABLE_SCHEMAS[table_name] | value_types)
        keys = pa.array(self._keys, pa.string())

        def iterate_row_groups() -> Iterator[pa.Table]:
            for view_index in self._view_indices if self._keys else ():
                columns = make_columns(self._arrays.read(f"view{view_index}_{kind}"))
                yield pa.table({"key": keys, "view": np.full(len(keys), view_index)} | columns, schema)

        return write_row_groups(self._output_directory, table_name, self._name, schema, iterate_row_groups())


class SamplePartWriter(ViewPartWriter):
    """Also writes the images, captions and metadata of the part `name`, which has records of the source `entry`."""

    def __init__(
        self, output_directory: Path, name: str, entry: SourceEntry, source_id: int, embed_dim: int, view_indices: range
    ) -> None:
        super().__init__(output_directory, name, embed_dim, view_indices)
        self._entry = entry
        self._source_id = source_id
        self._captions: list[dict[str, Any]] = []
        self._known_captions: dict[str, np.ndarray] = {}
        self._caption_features = np.zeros((0, embed_dim), np.float16)  # stays empty if there is no text tower
        self._samples: list[dict[str, object]] = []
        self._source_columns: list[dict[str, object]] = []
        self._skipped: list[dict[str, str]] = []
        self._missing_captions: list[dict[str, str]] = []
        self._metadata: list[tuple[int, int, int, int]] = []
        self._image_buffer: list[bytes] = []
        self._perceptual_hashes: list[np.ndarray] = []
        self._unchanged_rows: list[int] = []
        self._unchanged_caption_count = 0
        self._reused_count = 0

    def add_caption_features(self, new_texts: list[str], new_features: np.ndarray) -> None:
        """Store the features of all captions: `new_features` for `new_texts`, and the known ones for the others."""
        features = self._known_captions | dict(zip(new_texts, new_features, strict=True))
        self._caption_features = np.array([features[caption["text"]] for caption in self._captions])
        self._arrays.append("caption_pooled", self._caption_features)

    def finalize_part(self) -> Part:
        directory = self._output_directory
        self._arrays.append_bytes("pixels", self._image_buffer)
        self._arrays.append_bytes("caption_text", [caption["text"].encode() for caption in self._captions])
        self._arrays.append("index", np.array(self._metadata, np.int64))
        self._arrays.append_unchecked("kept", np.array(self._unchanged_rows, np.int64))
        self._arrays.append("signature", np.array(self._perceptual_hashes, np.int8))
        embedded_captions = self._captions[: len(self._caption_features)]
        embedding_column = _make_embedding_column(self._caption_features)
        tables = [
            *self._write_view_tables(),
            write_table(directory, "records", self._name, self._samples, build_source_columns(self._source_columns)),
            write_table(directory, "captions", self._name, self._captions),
            write_table(directory, "caption_embeddings", self._name, embedded_captions, embedding_column),
            write_table(directory, "skipped", self._name, self._skipped + self._missing_captions),
        ]
        return Part(
            name=self._name,
            files=sync_and_checksum(directory, tables + self._arrays.close()),
            source=self._source_id,
            rows=len(self._samples),
            captions=len(self._captions),
            skipped=len(self._skipped),
            reused=self._reused_count,
            kept=len(self._unchanged_rows),
            kept_captions=self._unchanged_caption_count,
        )

    def _add_records(self, records: list[PreparedRecord]) -> list[ImageViews]:
        for record, result in records:
            self._add_record(record, result)
        return [result.views for _, result in records if isinstance(result, PreparedSample)]

    def _add_record(self, record: Record, result: PreprocessingResult) -> None:
        key = f"{self._entry.name}/{record.key}"
        if isinstance(result, UnreadableImageError):
            self._skipped.append({"key": key, "reason": str(result)})
            return
        if record.lacks_caption:
            self._missing_captions.append({"key": key, "reason": NO_CAPTION})
        if isinstance(result, UnchangedSample):
            self._unchanged_rows.append(result.row)
            self._unchanged_caption_count += len(record.captions)
        else:
            self._add_sample(key, record, result)

    def _add_sample(self, key: str, record: Record, sample: PreparedSample) -> None:
        self._image_buffer.append(sample.encoded_image)
        if len(self._image_buffer) == IMAGE_CHUNK_SIZE:
            self._arrays.append_bytes("pixels", self._image_buffer)
            self._image_buffer.clear()
        label = -1 if record.label is None else record.label
        self._metadata.append((sample.content_hash, label, len(self._captions), len(record.captions)))
        self._perceptual_hashes.append(sample.perceptual_hash)
        self._reused_count += sample.is_reused
        self._captions.extend({"key": key, "text": text, "number": index} for index, text in enumerate(record.captions))
        self._known_captions |= sample.known_captions
        self._source_columns.append(dict(record.columns))
        row: dict[str, object] = {
            "key": key,
            "split": sample.split,
            "label": None if record.label is None else self._entry.classes[record.label],
            "source": self._entry.name,
            "width": sample.size[0],
            "height": sample.size[1],
            "content_hash": sample.content_hash,
            "holdout_rank": sample.holdout_rank,
            "part": self._name,
            "position": len(self._samples),
        }
        self._samples.append(row)


def _make_view_columns(params: np.ndarray) -> dict[str, pa.Array]:
    return dict(zip(VIEW_COLUMNS, map(pa.array, params.T), strict=True))


def _make_embedding_column(embeddings: np.ndarray) -> dict[str, pa.Array]:
    return {"embedding": to_vector_column(embeddings)}


def write_dead_links(output_directory: Path, name: str, source: Source, key_prefix: str) -> Part:
    """Stream the dead links of `source`, which can be half of its rows, to the part `name` of the table `skipped`."""
    path = output_directory / "skipped" / f"{name}.parquet"
    path.parent.mkdir(parents=True, exist_ok=True)
    schema = pa.schema(TABLE_SCHEMAS["skipped"])
    rows = (
        {"key": f"{key_prefix}/{key}", "reason": reason}
        for read_dead_links in source.dead_link_readers
        for key, reason in read_dead_links()
    )
    row_count = 0
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        for row_chunk in iterate_batches(rows, DEAD_LINK_CHUNK_SIZE):
            writer.write_table(pa.Table.from_pylist(row_chunk, schema))
            row_count += len(row_chunk)
    return Part(name=name, files=sync_and_checksum(output_directory, [path]), skipped=row_count)
