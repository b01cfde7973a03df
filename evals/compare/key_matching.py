"""Matching of a source's images to the rows of an index, whose keys may be other paths to them, or their ids."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loopclip.evals.compare.index_file import IndexFile

# Each keeps less of a path: its last three components, its last two, its filename, and that without its extension.
PATH_SUFFIX_PATTERNS = (r"^.*/([^/]*/[^/]*/[^/]*)$", r"^.*/([^/]*/[^/]*)$", r"^.*/([^/]*)$", r"^(?:.*/)?([^/]*)\.\w+$")

Keys: TypeAlias = pa.Array | pa.ChunkedArray


class KeyMatch(NamedTuple):
    rows: np.ndarray  # for each image, its row in the index, or -1
    key_column: str | None  # of the index


def match_keys(index: IndexFile, image_keys: Keys, image_columns: Mapping[str, Keys]) -> KeyMatch:
    """Match `image_keys` to rows of `index`, by the column and the form of key that pair the most.

    `image_columns` holds the source's columns that `index` has too, such as a product id.
    """
    best_match = KeyMatch(np.full(len(image_keys), -1), next(iter(index.key_columns), None))
    for column in index.key_columns:
        for rows in _iterate_matches(image_keys, image_columns.get(column), index.read_keys(column)):
            if (rows >= 0).sum() > (best_match.rows >= 0).sum():
                best_match = KeyMatch(rows, column)
            if (rows >= 0).sum() == min(len(rows), index.row_count):
                return best_match
    return best_match


def _iterate_matches(image_keys: Keys, image_ids: Keys | None, index_keys: Keys) -> Iterator[np.ndarray]:
    yield _find_rows(image_keys, index_keys)
    if image_ids is not None:
        yield _find_rows(image_ids, _null_duplicates(index_keys))
    image_paths = pc.utf8_normalize(image_keys, "NFKD")
    index_paths = pc.replace_substring(pc.utf8_normalize(index_keys, "NFKD"), "\\", "/")
    for pattern in PATH_SUFFIX_PATTERNS:
        index_suffixes = _null_duplicates(pc.replace_substring_regex(index_paths, pattern, r"\1"))
        yield _find_rows(pc.replace_substring_regex(image_paths, pattern, r"\1"), index_suffixes)


def _find_rows(image_keys: Keys, index_keys: Keys) -> np.ndarray:
    rows = pc.index_in(_null_duplicates(image_keys), index_keys, skip_nulls=True)
    return rows.fill_null(-1).to_numpy().astype(np.int64)


def _null_duplicates(keys: Keys) -> Keys:
    """Replace by null each of `keys` that occurs more than once, and so identifies no image."""
    counts = pc.value_counts(keys)
    duplicates = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    return pc.if_else(pc.is_in(keys, duplicates), None, keys)
