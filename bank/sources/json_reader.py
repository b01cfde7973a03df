"""JSON as a table: JSON Lines, a list of objects, an object keyed by image, COCO captions or a Label Studio export."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from loopclip.bank.sources.cell_values import Row
from loopclip.bank.sources.columns import find_columns, find_filename_roles, infer_role, normalize_column_name
from loopclip.bank.sources.filesystem import iterate_numbered_lines, wrap_read_errors
from loopclip.bank.sources.records import MAX_COLUMN_COUNT
from loopclip.runtime.errors import UserError

MAX_JSON_BYTES = 256 * 2**20  # the file is parsed whole, which takes several times its size in memory
# For each type of control that is read: the key of its value, and its column unless an annotation has several.
_LABEL_STUDIO_CONTROLS = {"choices": ("choices", "label"), "textarea": ("text", "caption")}

RowReader = Callable[[], Iterable[tuple[int, Row]]]  # yields each row with its 1-based number


def load_json(path: Path) -> Any:
    """Parse the file at `path`. Returns None if it is JSON Lines."""
    with wrap_read_errors(path):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise UserError(
                f"{path} is over {MAX_JSON_BYTES // 2**20} MiB. Save it as .jsonl, one object a line, or as Parquet."
            )
        text = path.read_text(encoding="utf-8-sig")
    try:
        return json.loads(text, object_hook=_drop_karpathy_tokens)
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data":
            return None
        raise UserError(f"{path} is not JSON: {error}. Correct it, or download it again.") from error


def open_json_table(path: Path) -> tuple[Sequence[str], RowReader]:
    """Return the column names of the JSON or JSON Lines file at `path`, and a function that reads its rows."""
    document = load_json(path) if path.suffix.lower() == ".json" else None
    read_objects: RowReader
    if document is None:
        read_objects = partial(_iterate_json_lines, path)
    else:
        read_objects = partial(enumerate, _extract_rows(path, document), 1)
    # Any row can have a new key, or another spelling of an earlier key, so all rows are read for the names.
    keys: dict[str, None] = {}
    for row_number, row in read_objects():
        keys.update(dict.fromkeys(row))
        if len(keys) > MAX_COLUMN_COUNT:
            raise UserError(f"{path} has over {MAX_COLUMN_COUNT:,} keys by row {row_number}. Use the same in each row.")
    if not keys:
        raise UserError(f"{path} is empty. Give it a JSON object for each image.")
    first_spellings = {normalize_column_name(key): key for key in reversed(keys)}
    column_by_key = {key: first_spellings[normalize_column_name(key)] for key in keys}

    def read_rows() -> Iterator[tuple[int, Row]]:
        for row_number, row in read_objects():
            yield row_number, {column_by_key[key]: cell for key, cell in row.items()}

    return list(dict.fromkeys(column_by_key.values())), read_rows


def iterate_coco_rows(document: dict[str, Any]) -> Iterator[Row]:
    """Yield a row for each caption in the COCO `document`, and one for each image so that uncaptioned ones are kept."""
    file_names = {image["id"]: image["file_name"] for image in document["images"]}
    for annotation in document["annotations"]:
        yield {"image": file_names[annotation["image_id"]], "caption": annotation["caption"]}
    for file_name in file_names.values():
        yield {"image": file_name}


def make_unknown_json_error(path: Path, error: Exception) -> UserError:
    cause = f"{error} is missing" if isinstance(error, KeyError) else "its structure differs"
    return UserError(
        f"{path} is neither COCO captions, a Karpathy or CoOp split file, nor a list of objects: {cause}. Pass a file "
        'such as captions_val2017.json, or one like [{"image": "a.jpg", "caption": "A cat"}].'
    )


def _drop_karpathy_tokens(item: dict[str, Any]) -> dict[str, Any]:
    """Keep only the text if `item` is a sentence of a Karpathy split file, whose tokens would dominate memory."""
    return {"raw": item["raw"]} if "raw" in item and "tokens" in item else item


def _iterate_json_lines(path: Path) -> Iterator[tuple[int, Row]]:
    for line_number, line in iterate_numbered_lines(path):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            if not isinstance(row, dict):
                raise ValueError("not an object")
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise UserError(
                f"{path}, line {line_number}: {cause}. Put one JSON object on each line or, if the whole file is one "
                "list, name it .json."
            ) from error
        yield line_number, row


def _extract_rows(path: Path, document: Any) -> list[Row]:
    """Convert `document`, the parsed contents of `path`, to a list of rows."""
    try:
        if isinstance(document, dict):
            return _extract_rows_from_object(path, document)
        if not all(isinstance(row, dict) for row in document):
            raise TypeError
    except (KeyError, TypeError, ValueError) as error:
        raise make_unknown_json_error(path, error) from error
    if not _is_label_studio_export(document):
        return document
    try:
        return _flatten_label_studio_tasks(document)
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{path} has a malformed Label Studio task ({error!r}). Export it again as JSON.") from error


def _extract_rows_from_object(path: Path, document: dict[str, Any]) -> list[Row]:
    """Read `document` as COCO captions, a single row, a wrapper around a list of rows, or else as keyed by image."""
    if "images" in document and "annotations" in document:
        return list(iterate_coco_rows(document))
    if any(isinstance(document[key], str) for key in find_columns("image", document, None)):
        return [document]
    lists = [value for value in document.values() if isinstance(value, list) and value]
    if len(lists) == 1 and isinstance(lists[0][0], dict):  # such as {"version": 1, "data": […]}
        return _extract_rows(path, lists[0])
    role = next(iter(find_filename_roles(path)), None)
    if role is None:
        role = "caption" if lists else infer_role(list(document.values()))
    return [{"id": key} | (value if isinstance(value, dict) else {role: value}) for key, value in document.items()]


def _is_label_studio_export(rows: Sequence[dict[str, Any]]) -> bool:
    return bool(rows) and isinstance(rows[0].get("data"), dict) and "annotations" in rows[0]


def _flatten_label_studio_tasks(tasks: Sequence[dict[str, Any]]) -> list[Row]:
    """Return a row for each annotation in `tasks` that was not cancelled, and for each task that has none."""
    annotated_tasks = [(task["data"], results) for task in tasks for results in _iterate_image_results(task)]
    repeated_types = {
        control_type
        for _, results in annotated_tasks
        for control_type, result_count in Counter(result["type"] for result in results).items()
        if result_count > 1
    }
    rows: list[Row] = []
    for task_data, results in annotated_tasks:
        row = dict(task_data)
        for result in results:
            value_key, default_column = _LABEL_STUDIO_CONTROLS[result["type"]]
            column = str(result["from_name"]) if result["type"] in repeated_types else default_column
            values = result["value"][value_key]
            row[column] = values[0] if len(values) == 1 else values or None
        rows.append(row)
    return rows


def _iterate_image_results(task: dict[str, Any]) -> Iterator[list[dict[str, Any]]]:
    """Yield, for each annotation of `task`, the results for the whole image. A region's result has `original_width`."""
    annotations = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
    for annotation in annotations or [{"result": []}]:
        yield [
            result
            for result in annotation["result"]
            if result["type"] in _LABEL_STUDIO_CONTROLS and "original_width" not in result
        ]
