"""The command `bank import`: reading image features that were computed elsewhere, and joining them to images by ID."""

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from loopclip.bank.images import IMAGE_SUFFIXES
from loopclip.bank.sources import Record, Source, SourceOptions
from loopclip.bank.sources.filesystem import read_nonempty_lines
from loopclip.bank.store.manifest import TRAIN, Manifest, compute_file_crc
from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.base import Teacher
from loopclip.bank.teachers.loading import TEACHER_DIRECTORY, identify_teacher, load_teacher
from loopclip.bank.write.create import BuildRequest, build_or_resume_bank
from loopclip.bank.write.extractor import ExtractionOptions
from loopclip.bank.write.hash_index import HashIndex, hash_to_int64
from loopclip.bank.write.inputs import EvalSpecs, SourceSpecs, open_inputs
from loopclip.models.config import CLIP_PREPROCESS, TeacherInfo
from loopclip.runtime.device import create_device_context
from loopclip.runtime.errors import UserError
from loopclip.runtime.seeding import hash_json
from loopclip.runtime.workspace import PathLike, Workspace

ID_COLUMNS = ("image_id", "image_path", "key", "id")
ID_HEADERS = (*ID_COLUMNS, "ids", "image", "file", "filename", "file_name", "path")
VECTOR_COLUMNS = ("features", "embedding", "feature", "embeddings")
FEATURE_CHUNK_SIZE = 4096
MAX_ID_DEPTH = 4  # trailing path components that are compared
UNKNOWN_TEACHER_NAME = "imported"

FeatureChunk = tuple[list[str | int], np.ndarray]  # IDs, and one vector for each


def import_bank(
    features: PathLike,
    *,
    ids: PathLike | None = None,
    data: SourceSpecs = (),
    teacher: str | None = None,
    weights: PathLike | None = None,
    evals: EvalSpecs | None = None,
    name: str | None = None,
    limit: int | None = None,
    options: SourceOptions | None = None,
    device: str = "auto",
    precision: str = "auto",
    home: PathLike | None = None,
) -> Bank:
    """Build a bank from the images of `data` and their precomputed `features`. `ids` names the rows of a .npy file.

    With `teacher`, a sample of the features is checked against it, and it embeds the captions and `evals`.
    """
    if not data:
        raise UserError("--data is missing. Students train on pixels, so give the images of the features as --data.")
    if weights and not teacher:
        raise UserError(f"--weights {weights} needs --teacher, to name their architecture.")
    device_context = create_device_context(device, precision)
    workspace = Workspace(home)
    open_build_inputs = partial(open_inputs, data, evals or {}, limit, options or SourceOptions())
    inputs = open_build_inputs()
    teacher_name, teacher_checksums = identify_teacher(teacher, weights) if teacher else (UNKNOWN_TEACHER_NAME, [])
    workspace.banks_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=workspace.banks_directory) as temporary_file:
        joined_sources = [bank_input.source for bank_input in inputs if bank_input.split == TRAIN or not teacher]
        ids_path = Path(ids).expanduser() if ids else None
        imported_features = ImportedFeatures(Path(features).expanduser(), ids_path, joined_sources, temporary_file)
        embed_dim = imported_features.vectors.shape[1]

        def hash_request(sources: list[object], view_count: int) -> str:
            return hash_json(imported_features.checksums, teacher_name, teacher_checksums, sources, precision)

        def create_manifest(bank_directory: Path) -> tuple[Manifest, Teacher | None]:
            loaded_teacher = load_teacher(teacher, weights) if teacher else None
            if loaded_teacher:
                info = loaded_teacher.save(bank_directory / TEACHER_DIRECTORY, teacher_name)
            else:
                info = TeacherInfo(name=teacher_name, library="none", embed_dim=embed_dim, preprocess=CLIP_PREPROCESS)
            if info.embed_dim != embed_dim:
                raise UserError(f"These features have {embed_dim} dimensions, but {teacher}'s have {info.embed_dim}.")
            return Manifest(teacher=info, layers=(), grid=0), loaded_teacher

        request = BuildRequest(
            teacher_name=teacher_name,
            inputs=inputs,
            reopen_inputs=open_build_inputs,
            view_count=1,
            limit=limit,
            hash_request=hash_request,
            create_manifest=create_manifest,
        )
        extraction_options = ExtractionOptions(device_context, feature_lookup=imported_features)
        bank = build_or_resume_bank(request, workspace, name, extraction_options)
    assert bank is not None
    return bank


class ImportedFeatures:
    """Copies the vectors at `path` to `temporary_file`, and looks them up for the records of `sources`.

    IDs are compared by as many trailing path components as every ID and every image has.
    """

    def __init__(self, path: Path, ids_path: Path | None, sources: Sequence[Source], temporary_file: IO[bytes]) -> None:
        file_pairs = find_feature_files(path, ids_path)
        hash_chunks = []  # each is [IDs, depths]
        embed_dims = set()
        id_types = set()
        max_depth = MAX_ID_DEPTH
        for table_path, array_path in file_pairs:
            for image_ids, vectors in read_features(table_path, array_path):
                split_ids = [_split_id(image_id) for image_id in image_ids]
                max_depth = min(max_depth, *map(len, split_ids))
                depths = range(1, max_depth + 1)
                hash_chunks.append(np.array([[_hash_id(parts, depth) for depth in depths] for parts in split_ids]))
                embed_dims.add(vectors.shape[1])
                example_id = image_ids[0]
                id_types.add(type(example_id))
                temporary_file.write(vectors.tobytes())
        if not embed_dims:
            raise UserError(f"{path} holds no features.")
        if len(embed_dims) != 1:
            raise UserError(
                f"{path} holds vectors of {len(embed_dims)} lengths. Import one model's features at a time."
            )
        temporary_file.flush()
        values = np.memmap(temporary_file, np.float16, "r")  # type: ignore[call-overload]
        self.vectors = values.reshape(-1, embed_dims.pop())
        self.checksums = [compute_file_crc(file_path) for pair in file_pairs for file_path in pair if file_path]
        self._has_integer_ids = id_types == {int}
        self._depth = min(max_depth, min(len(self._get_record_id(record)) for record in _iterate_all_records(sources)))
        self._id_index = HashIndex(np.concatenate([chunk[:, self._depth - 1] for chunk in hash_chunks]))
        self._check_join(sources, example_id)

    def __call__(self, record: Record) -> np.ndarray | None:
        """Return the vector of `record`, or None."""
        indices = self._find_indices(record)
        return np.array(self.vectors[indices[0]]) if len(indices) else None

    def _get_record_id(self, record: Record) -> list[str]:
        """Return the path components of the `image_id` column of `record`, or else of its key."""
        image_id = next((value for column, value in record.columns.items() if column.lower() == "image_id"), None)
        parts = _split_id(record.key if image_id in (None, "") else str(image_id))
        # COCO's image 139 is in the file 000000000139.jpg or COCO_val2014_000000000139.jpg.
        match = re.fullmatch(r"(?:COCO_\w+_)?(\d{1,30})", parts[-1]) if self._has_integer_ids else None
        return [str(int(match[1]))] if match else parts

    def _find_indices(self, record: Record) -> np.ndarray:
        return self._id_index.find_indices(_hash_id(self._get_record_id(record), self._depth))

    def _check_join(self, sources: Sequence[Source], example_id: str | int) -> None:
        """Raise UserError if an ID is ambiguous, or if none matches a record of `sources`."""
        is_matched = np.zeros(len(self.vectors), bool)
        for record in _iterate_all_records(sources):
            indices = self._find_indices(record)
            if len(indices) and (is_matched[indices[0]] or (self.vectors[indices] != self.vectors[indices[0]]).any()):
                raise UserError(
                    f"The id of {record.key} belongs to several images or several features. Use each image's "
                    "path within its source as image_id, or give the source an image_id column."
                )
            is_matched[indices] = True
        if not is_matched.any():
            example_key = next(_iterate_all_records(sources)).key
            raise UserError(
                f"No id matches an image: one id is {example_id!r}, and one image is {example_key!r}. "
                "An id is the image's path, name or number, or the source's image_id column."
            )


def _iterate_all_records(sources: Sequence[Source]) -> Iterator[Record]:
    return (record for source in sources for record in source.iterate_records())


def _split_id(image_id: str | int) -> list[str]:
    """Return the path components of `image_id`, without an image suffix."""
    text = str(image_id).strip().replace("\\", "/")
    if text.lower().endswith(IMAGE_SUFFIXES):
        text = text.rpartition(".")[0]
    return [part for part in text.split("/") if part not in ("", ".")] or [""]


def _hash_id(parts: Sequence[str], depth: int) -> int:
    """Hash the last `depth` of the path components `parts`."""
    return hash_to_int64("/".join(parts[-depth:]))


def find_feature_files(path: Path, ids_path: Path | None = None) -> list[tuple[Path, Path | None]]:
    """Return each table of IDs at `path`, paired with the .npy file of its vectors if the table does not have them."""
    if path.suffix.lower() == ".npy":
        if ids_path is None:
            raise UserError(f"{path} does not say which image each row is of. Give --ids FILE, with one id a line.")
        return [(ids_path, path)]
    if ids_path is not None:
        raise UserError(f"--ids {ids_path} applies only to a .npy file of features, which {path} is not. Omit --ids.")
    file_pairs: list[tuple[Path, Path | None]] = []
    if (path / "img_emb").is_dir():
        for array_path in sorted((path / "img_emb").glob("img_emb_*.npy")):
            shard_number = array_path.stem.rpartition("_")[2]
            file_pairs.append((path / "metadata" / f"metadata_{shard_number}.parquet", array_path))
    else:
        table_paths = [path] if path.is_file() else sorted(path.rglob("[!.]*.parquet"))
        file_pairs = [(table_path, None) for table_path in table_paths]
    if not file_pairs:
        raise UserError(
            f"There are no features in {path}. Give Parquet with the columns image_id and features, "
            "a .npy file with --ids, or clip-retrieval's output directory, which holds img_emb and metadata."
        )
    return file_pairs


def read_features(table_path: Path, array_path: Path | None) -> Iterator[FeatureChunk]:
    """Yield chunks of the IDs in `table_path` with their L2-normalized vectors, from `array_path` if it is given."""
    chunks = _read_parquet_chunks(table_path) if array_path is None else _read_array_chunks(table_path, array_path)
    try:
        for image_ids, vectors in chunks:
            if not all(isinstance(image_id, str | int) for image_id in image_ids):
                raise ValueError("each id must be an integer or a string")
            norms = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
            invalid_indices = np.flatnonzero(~np.isfinite(norms) | (norms == 0))
            if len(invalid_indices):
                raise ValueError(f"the vector of {image_ids[invalid_indices[0]]!r} is zero or not finite")
            yield image_ids, (vectors / norms).astype(np.float16)
    except (pa.ArrowException, OSError, ValueError, EOFError) as error:
        raise UserError(f"The features in {array_path or table_path} cannot be imported: {error}.") from error


def _read_parquet_chunks(table_path: Path) -> Iterator[FeatureChunk]:
    file = pq.ParquetFile(table_path)
    id_column = _find_column(table_path, file, ID_COLUMNS)
    vector_column = _find_column(table_path, file, VECTOR_COLUMNS)
    for batch in file.iter_batches(FEATURE_CHUNK_SIZE, columns=[id_column, vector_column]):
        yield batch[id_column].to_pylist(), _to_matrix(batch[vector_column])


def _read_array_chunks(ids_path: Path, array_path: Path) -> Iterator[FeatureChunk]:
    vectors = np.lib.format.open_memmap(array_path, mode="r")
    image_ids = _read_ids(ids_path)
    if vectors.ndim != 2 or vectors.dtype.kind not in "fiu":
        raise ValueError(
            f"it holds {vectors.dtype} of shape {vectors.shape}, and not one row of numbers for each image"
        )
    if len(vectors) != len(image_ids):
        raise ValueError(
            f"it has {len(vectors):,} rows, but {ids_path} has {len(image_ids):,} ids. Give one id for each row"
        )
    for start in range(0, len(image_ids), FEATURE_CHUNK_SIZE):
        yield image_ids[start : start + FEATURE_CHUNK_SIZE], vectors[start : start + FEATURE_CHUNK_SIZE]


def _read_ids(path: Path) -> list[str | int]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        file = pq.ParquetFile(path)
        return file.read([_find_column(path, file, ID_COLUMNS)]).column(0).to_pylist()
    if suffix == ".npy":
        return np.lib.format.open_memmap(path, mode="r").ravel().tolist()
    if suffix == ".json":
        image_ids = json.loads(path.read_bytes())
        if not isinstance(image_ids, list):
            raise ValueError(f"{path} must hold one list of ids")
        return image_ids
    lines = [line.strip().strip('"') for line in read_nonempty_lines(path)]
    if lines and lines[0].lower() in ID_HEADERS:
        del lines[0]
    return list(map(int, lines)) if all(line.isdecimal() for line in lines) else list(lines)


def _find_column(table_path: Path, file: pq.ParquetFile, accepted_names: tuple[str, ...]) -> str:
    """Return the first of `accepted_names` that `file` has, in the file's spelling."""
    columns = {name.strip().lower(): name for name in file.schema_arrow.names}
    for name in accepted_names:
        if name in columns:
            return columns[name]
    raise UserError(
        f"{table_path} has no column {accepted_names[0]}; it has {', '.join(columns.values())}. Rename the right one."
    )


def _to_matrix(column: pa.Array) -> np.ndarray:
    lengths = pc.list_value_length(column).unique().to_pylist()
    if len(lengths) > 1 or not lengths[0]:
        raise ValueError("every row needs a vector, and all vectors need the same length")
    return column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), -1)
