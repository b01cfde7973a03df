"""Parsing of a table's cell, or of a sidecar file's text, as captions, a label, a boolean or a split."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from loopclip.bank.sources.filesystem import to_nfc
from loopclip.bank.sources.records import to_scalar
from loopclip.bank.sources.split_names import NO_SPLITS_FLAG, parse_split_name

Row = Mapping[str, Any]

NO_COLUMN = "none"  # as the value of a column option, disables that role
ASSISTANT_SPEAKERS = ("gpt", "assistant", "model")
MESSAGE_TEXT_KEYS = ("value", "content", "caption", "text", "raw")
_LIST_LITERAL = re.compile(r"""\[\s*["'].*["']\s*\]""", re.DOTALL)
_SCIENTIFIC_NOTATION = re.compile(r"-?\d\.\d+[eE]\+\d\d")
_BOOLEAN_VALUES: dict[object, bool] = {0: False, 1: True, "false": False, "true": True}


def parse_captions(cell: Any) -> tuple[str, ...]:
    """Parse `cell` as a text, a list of texts, or a conversation, of which only the assistant's messages are kept."""
    if isinstance(cell, str) and _LIST_LITERAL.fullmatch(cell):  # a list that was written to a CSV file
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            cell = ast.literal_eval(cell)
    if isinstance(cell, list):
        return tuple(caption for item in cell for caption in parse_captions(item))
    if isinstance(cell, dict):
        speaker = cell.get("from") or cell.get("role")
        if (speaker and str(speaker).lower() not in ASSISTANT_SPEAKERS) or cell.get("type", "text") != "text":
            return ()
        for key in MESSAGE_TEXT_KEYS:
            if key in cell:
                return parse_captions(cell[key])
    if isinstance(cell, dict | bytes):
        raise ValueError(f"the caption is neither text nor a list of texts. {_format_column_advice('caption')}")
    value = to_scalar(cell)
    text = "" if value is None else str(value).strip()
    return (text,) if text else ()


def parse_label(cell: Any) -> str | None:
    """Parse `cell` as one class name or number. Returns None if it is empty."""
    if isinstance(cell, list | dict | bytes):
        raise ValueError(f"the label is not a single name or number. {_format_column_advice('label')}")
    value = to_scalar(cell)
    if value is None:
        return None
    label = to_nfc(str(value).strip())
    # pandas writes 3.0 in a column with missing values, and NumPy's savetxt writes 3.000000000000000000e+00.
    if _SCIENTIFIC_NOTATION.fullmatch(label):
        label = str(float(label))
    return re.sub(r"^(-?\d+)\.0$", r"\1", label) or None


def parse_boolean(cell: Any) -> bool | None:
    """Parse `cell` as 0, 1, false or true. Returns None for any other value."""
    try:
        return _BOOLEAN_VALUES.get(float(cell))
    except (TypeError, ValueError, OverflowError):
        return _BOOLEAN_VALUES.get(str(cell).strip().lower())


def parse_split(cell: Any) -> str:
    """Parse `cell` as "train", "val" or "test". Raises ValueError for any other value."""
    text = "" if cell is None else str(cell).strip()
    split = parse_split_name(text)
    if split:
        return split
    description = repr(text[:40]) if text else "empty"
    raise ValueError(
        f"the split is {description}, so it is unclear whether to train on this image. Write train, val or test or, "
        f"to train on every row, pass {NO_SPLITS_FLAG}"
    )


def is_dead_link(row: Row) -> bool:
    """Return whether `row` is img2dataset's record of a failed download."""
    return row.get("status") in ("failed_to_download", "failed_to_resize")


def get_dead_link_reason(row: Row) -> str:
    details = (str(to_scalar(row[name])) for name in ("url", "error_message") if row.get(name))
    return ": ".join(["dead link", *details])


def _format_column_advice(role: str) -> str:
    return f"Name another column with --{role}-column, or pass --{role}-column {NO_COLUMN}"
