"""A user's index of embeddings, in Parquet, read in batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import Tensor

from loopclip.runtime.errors import UserError
from loopclip.runtime.workspace import PathLike

BATCH_ROW_COUNT = 4096
READ_BUFFER_BYTES = 2**20  # without a buffer, pyarrow reads a whole row group, which may be the whole file
PREFERRED_KEY_COLUMNS = ("key", "path", "image_path", "filepath", "file_name", "filename", "file", "image", "id")


class IndexFile:
    """The Parquet file, or directory of them, at `path`. Its embeddings must have `embed_dim` values."""

    def __init__(self, path: PathLike, embed_dim: int, embedding_column: str | None, key_column: str | None) -> None:
        self.path = Path(path).expanduser()
        self.embed_dim = embed_dim
        self.file_paths = sorted(self.path.rglob("[!._]*.parquet")) if self.path.is_dir() else [self.path]
        if not (self.file_paths and self.path.exists()):
            raise UserError(f"There is no Parquet file at --index {path}. `loopclip embed teacher SRC` writes one.")
        self.row_count = 0
        for file_path in self.file_paths:
            with _open_parquet(file_path) as file:
                self.row_count += file.metadata.num_rows
                self.schema = file.schema_arrow
        if self.row_count < 2:
            raise UserError(f"--index {path} has {self.row_count} rows, and a search needs at least 2.")
        self.embedding_column = self._select_embedding_column(embedding_column)
        self.key_columns = self._select_key_columns(key_column)

    @property
    def model_name(self) -> str | None:
        """The model that embedded the rows, if `embed` wrote the file."""
        return (self.schema.metadata or {}).get(b"loopclip", b"").decode(errors="replace") or None

    def _select_embedding_column(self, requested: str | None) -> str:
        names = [field.name for field in self.schema if _is_vector_type(field.type)]
        if requested is None and (len(names) == 1 or "embedding" in names):
            return names[0] if len(names) == 1 else "embedding"
        if requested and requested in names:
            return requested
        if not names:
            columns = ", ".join(f"{field.name} ({field.type})" for field in list(self.schema)[:10])
            raise UserError(f"--index {self.path} has no column with a list of numbers in each row. It has: {columns}.")
        raise UserError(f"Set --embedding-column to the image embeddings of {self.path}: one of {', '.join(names)}.")

    def _select_key_columns(self, requested: str | None) -> list[str]:
        """Return the columns that may identify an item, the likeliest first."""
        names = [field.name for field in self.schema if _is_key_type(field.type)]
        if requested is None:
            preferred = [name for key in PREFERRED_KEY_COLUMNS for name in names if name.lower() == key]
            return list(dict.fromkeys(preferred + names))
        if requested not in names:
            raise UserError(
                f"--key-column {requested} is not among the string and integer columns of {self.path}: {names}."
            )
        return [requested]

    def read_keys(self, column: str) -> pa.ChunkedArray:
        """Return the values of `column` as strings."""
        return pa.chunked_array([batch.cast(pa.string()) for batch in self._iterate_column(column)], pa.string())

    def iterate_embeddings(self) -> Iterator[Tensor]:
        """Yield batches of L2-normalized float32 rows. A null, zero or non-finite row is all zeros."""
        for batch in self._iterate_column(self.embedding_column):
            yield self._convert_batch(batch)

    def read_embeddings(self, rows: np.ndarray) -> Tensor:
        """Return the embeddings at the indices `rows`, in that order."""
        embeddings = torch.zeros(len(rows), self.embed_dim)
        start = 0
        for batch in self._iterate_column(self.embedding_column):
            if start > rows.max(initial=-1):
                break
            is_in_batch = (start <= rows) & (rows < start + len(batch))
            if is_in_batch.any():
                embeddings[torch.from_numpy(is_in_batch)] = self._convert_batch(batch.take(rows[is_in_batch] - start))
            start += len(batch)
        return embeddings

    def _iterate_column(self, column: str) -> Iterator[pa.Array]:
        for file_path in self.file_paths:
            with _open_parquet(file_path) as file:
                if column not in file.schema_arrow.names:
                    raise UserError(f"{file_path} has no column {column}, unlike other files of --index {self.path}.")
                for batch in file.iter_batches(BATCH_ROW_COUNT, columns=[column], use_threads=False):
                    yield batch[column]

    def _convert_batch(self, batch: pa.Array) -> Tensor:
        values = batch.storage if isinstance(batch, pa.ExtensionArray) else batch
        value_rows = np.arange(len(batch))  # the row of each of `values`
        while not pa.types.is_primitive(values.type):  # a model's output is often saved with shape [1, D]
            value_rows = np.repeat(value_rows, pc.list_value_length(values).fill_null(0).to_numpy())
            values = values.flatten()
        lengths = np.bincount(value_rows, minlength=len(batch))
        wrong_lengths = lengths[(lengths != 0) & (lengths != self.embed_dim)]
        if len(wrong_lengths):
            raise UserError(
                f"The column {self.embedding_column} of {self.path} has embeddings of {wrong_lengths[0]} values, and "
                f"the model's have {self.embed_dim}. Give an index that this model's teacher embedded."
            )
        embeddings = np.zeros((len(batch), self.embed_dim), np.float32)
        embeddings[lengths != 0] = values.to_numpy(zero_copy_only=False).reshape(-1, self.embed_dim)
        embeddings[~np.isfinite(embeddings).all(1)] = 0
        return F.normalize(torch.from_numpy(embeddings), dim=1)


@contextmanager
def _open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=READ_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"--index {path} cannot be read as Parquet: {error}") from error


def _is_vector_type(data_type: pa.DataType) -> bool:
    data_type = getattr(data_type, "storage_type", data_type)  # tensor types are extensions of lists
    if not isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return False
    value_type = data_type.value_type
    return pa.types.is_floating(value_type) or pa.types.is_int8(value_type) or _is_vector_type(value_type)


def _is_key_type(data_type: pa.DataType) -> bool:
    data_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
    return pa.types.is_integer(data_type) or data_type in (pa.string(), pa.large_string(), pa.string_view())
