"""A tolerant reader for CSV and TSV files, with detection of the delimiter and the header.

Python's csv, pandas and DuckDB all let one stray quote merge the rows after it into one cell. Here a quoted cell spans
lines only if its quote closes properly and it does not join lines that each name an image.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from loopclip.bank.sources.columns import (
    ID_COLUMN_NAMES,
    SAMPLE_ROW_COUNT,
    find_columns,
    find_filename_roles,
    get_requested_columns,
    infer_role,
    normalize_column_name,
)
from loopclip.bank.sources.filesystem import iterate_numbered_lines
from loopclip.bank.sources.image_paths import is_image_cell
from loopclip.bank.sources.records import SourceOptions
from loopclip.bank.sources.split_names import parse_split_name
from loopclip.runtime.errors import UserError

DELIMITERS = "\t,;|"
SPACE = " "  # as a delimiter, only the first space of a line counts
MAX_HEADER_LINE_NUMBER = 100
MAX_LINES_PER_CELL = 200
_SUMMARY_ROW_LABEL = re.compile(r"(grand |sub-?)?totals?:?|sum", re.IGNORECASE)  # in a spreadsheet
_QUOTED_TEXT = r'(?:[^"]++|"")*+'  # possessive, so that matching takes linear time

NumberedLine = tuple[int, str]


class Header(NamedTuple):
    line_number: int  # the rows start after this line
    delimiter: str
    column_names: list[str]
    image_column_index: int
    has_image_ids: bool = False  # the image cells have no image extension
    is_inferred: bool = False  # the file has no header


def detect_header(path: Path, options: SourceOptions, has_image: Callable[[str], bool]) -> Header:
    """Detect the header of `path`: the last line that names an image column before the first that names an image.

    `has_image` returns whether a cell is the path or the id of an existing image.
    """
    first_lines = islice(iterate_numbered_lines(path), SAMPLE_ROW_COUNT)
    lines = [(line_number, text) for line_number, text in first_lines if text.strip(DELIMITERS + ' "')]
    if not lines:
        raise UserError(f"{path} is empty. Give it a line such as 'image,caption', and a row for each image.")
    header = None
    for line_index, (line_number, text) in enumerate(lines):
        if line_number > MAX_HEADER_LINE_NUMBER:
            break
        cells_by_delimiter = {delimiter: _split_and_strip_cells(text, delimiter) for delimiter in DELIMITERS + SPACE}
        delimiter = _select_row_delimiter(cells_by_delimiter)
        if delimiter:
            if header:
                return header
            cells = cells_by_delimiter[delimiter]
            image_index = next(index for index, cell in enumerate(cells) if is_image_cell(cell))
            names = _split_and_strip_cells(lines[line_index - 1][1], delimiter) if line_index else [""]
            if _count_nonempty_cells(names) > 1 or (len(cells) == 1 and names[0]):
                return Header(lines[line_index - 1][0], delimiter, names, image_index)
            return _infer_column_names(path, lines[line_index:], delimiter, image_index, options)
        for delimiter in DELIMITERS:
            names = cells_by_delimiter[delimiter]
            image_columns = find_columns("image", names, options.image_column)
            is_wider = header is None or _count_nonempty_cells(names) > _count_nonempty_cells(header.column_names)
            if image_columns and is_wider:
                header = Header(line_number, delimiter, names, names.index(image_columns[0]))
    return (header or _detect_id_table_header(path, lines, options, has_image))._replace(has_image_ids=True)


def read_csv_rows(
    path: Path, header: Header, is_image_reference: Callable[[str], bool]
) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Yield the line number and the cells of each row of `path` below `header`. Cells are text, or None if empty.

    `is_image_reference` returns whether a cell names an image, which tells a row from the continuation of a cell.
    """
    names = header.column_names
    delimiter = header.delimiter
    lower_case_names = [name.lower() for name in names if name]
    if len(set(lower_case_names)) < len(lower_case_names):
        raise UserError(f"{path}, line {header.line_number}: two columns have the same name. Rename one.")
    column_count = max(index for index, name in enumerate(names) if name) + 1
    # In a file of only paths and captions, such as Flickr's, any further comma belongs to the caption.
    ends_in_caption = len(names) == 2 and delimiter != "\t" and bool(find_columns("caption", names[1:], None))

    def is_row(cells: list[str]) -> bool:
        image_index = header.image_column_index
        return len(cells) > image_index and is_image_reference(cells[image_index].strip(' "'))

    lines: Iterator[NumberedLine] = islice(iterate_numbered_lines(path), header.line_number, None)
    if delimiter != SPACE:
        lines = _join_quoted_lines(lines, delimiter, is_row)
    for line_number, text in lines:
        cells = split_cells(text, delimiter)
        if len(cells) < column_count and text.count(delimiter) == len(names) - 1 and is_row(text.split(delimiter)):
            cells = text.split(delimiter)  # two stray quotes on one line
        if "".join(cells[column_count:]).strip():
            if not ends_in_caption or cells != text.split(delimiter):
                raise UserError(
                    f"{path}, line {line_number} has {len(cells)} cells, but the header names {column_count}. Put "
                    f"double quotes around a cell that contains {delimiter!r}, or name every column."
                )
            cells[1:] = [delimiter.join(cells[1:])]
        cells = [cell.strip() for cell in cells[:column_count]]
        if not any(cells) or cells == names[:column_count]:  # concatenated files repeat their header
            continue
        if _SUMMARY_ROW_LABEL.fullmatch(next(filter(None, cells))) and not is_row(cells):
            continue
        if len(cells) < column_count and not is_row(cells):
            raise UserError(
                f"{path}, line {line_number} is not a row of the table: {text[:60]!r}. Remove it, or put double "
                "quotes around a caption that spans lines."
            )
        padded_cells = chain(cells, [""] * column_count)
        yield line_number, {name: cell or None for name, cell in zip(names, padded_cells, strict=False)}


def split_cells(text: str, delimiter: str) -> list[str]:
    """Split `text` at `delimiter`. A cell that is not properly quoted is kept verbatim, with its quotes."""
    if delimiter == SPACE:
        return text.strip().split(SPACE, 1)
    if '"' not in text:
        return text.split(delimiter)
    matches = _compile_cell_pattern(delimiter).findall(text + delimiter)
    return [quoted.replace('""', '"') or unquoted for quoted, unquoted in matches]


def _select_row_delimiter(cells_by_delimiter: dict[str, list[str]]) -> str | None:
    """Return the delimiter that best isolates an image path in one line, or None if the line has no image path."""
    delimiters = [delimiter for delimiter, cells in cells_by_delimiter.items() if any(map(is_image_cell, cells))]
    if not delimiters:
        return None
    # A wrong delimiter leaves the path joined to adjacent cells, so the shortest path wins. But paths can hold spaces.
    best = min(delimiters, key=lambda delimiter: min(map(len, filter(is_image_cell, cells_by_delimiter[delimiter]))))
    return delimiters[0] if best == SPACE and not is_image_cell(cells_by_delimiter[SPACE][0]) else best


def _detect_id_table_header(
    path: Path, lines: Sequence[NumberedLine], options: SourceOptions, has_image: Callable[[str], bool]
) -> Header:
    """Detect the header where no cell of `lines` is a file name.

    If the first line starts with an image's id, there is no header. Otherwise it is the first line as wide as the last.
    """
    delimiters = [delimiter for delimiter in DELIMITERS if 2 * sum(delimiter in text for _, text in lines) > len(lines)]
    for delimiter in (*delimiters, DELIMITERS[0], SPACE):
        if has_image(_split_and_strip_cells(lines[0][1], delimiter)[0]):
            return _infer_column_names(path, lines, delimiter, 0, options)
    delimiter = (delimiters or DELIMITERS)[0]
    headers = [
        Header(line_number, delimiter, _split_and_strip_cells(text, delimiter), 0) for line_number, text in lines
    ]
    min_cell_count = _count_nonempty_cells(headers[-1].column_names)
    candidates = [header for header in headers if _count_nonempty_cells(header.column_names) >= min_cell_count]
    # A spreadsheet can have a row of group titles above the column names.
    for header in candidates[:2]:
        if normalize_column_name(header.column_names[0]) in ID_COLUMN_NAMES:
            return header
    return candidates[0]


def _infer_column_names(
    path: Path, lines: Sequence[NumberedLine], delimiter: str, image_index: int, options: SourceOptions
) -> Header:
    """Name the columns of a headerless table: by role where `lines` show it, else `column1`, `column2` and so on."""
    rows = [_split_and_strip_cells(text, delimiter) for _, text in lines]
    first_line_number, first_text = lines[0]
    if delimiter == "," and image_index == 0 and '"' not in first_text and _has_unquoted_commas(first_text, rows):
        rows = [[cells[0], ", ".join(cells[1:])] for cells in rows]
    names = [f"column{index + 1}" for index in range(len(rows[0]))]
    columns = {index: [row[index] for row in rows if index < len(row) and row[index]] for index in range(len(names))}
    has_repeated_images = len({cell.partition("#")[0] for cell in columns.pop(image_index)}) < len(rows)
    filename_roles = find_filename_roles(path)
    index_by_role = {"image": image_index}
    for index, cells in columns.items():
        is_numeric = all(re.fullmatch(r"[-\d.\s]+", cell) for cell in cells)
        # Among several columns, numbers could be sizes or boxes. Several numbers in one cell are never a label.
        if not cells or (is_numeric and (len(columns) > 1 or " " in cells[0] or has_repeated_images)):
            continue
        if all(map(parse_split_name, cells)):
            index_by_role.setdefault("split", index)
        elif len(filename_roles) == len(columns) == 1:
            index_by_role[filename_roles[0]] = index
        else:
            index_by_role.setdefault("caption" if has_repeated_images else infer_role(cells), index)
    requested_columns = get_requested_columns(options)
    for role, index in index_by_role.items():
        if not requested_columns[role] and names[index] not in requested_columns.values():
            names[index] = role
    return Header(first_line_number - 1, delimiter, names, image_index, is_inferred=True)


def _has_unquoted_commas(first_text: str, rows: Sequence[list[str]]) -> bool:
    """Return whether the commas after each line's first are part of a caption, judging by `first_text` and `rows`."""
    return len(set(map(len, rows))) > 1 or bool(re.match(r"[^,]*,\S.*, ", first_text))


def _split_and_strip_cells(text: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in split_cells(text, delimiter)]


def _count_nonempty_cells(cells: list[str]) -> int:
    return sum(map(bool, cells))


@cache
def _compile_cell_pattern(delimiter: str) -> re.Pattern[str]:
    """Return a pattern for one cell and the `delimiter` after it. Its groups are the quoted and the unquoted text."""
    escaped = re.escape(delimiter)
    return re.compile(f' *+"({_QUOTED_TEXT})" *+{escaped}|([^{escaped}]*+){escaped}')


@cache
def _compile_row_pattern(delimiter: str) -> re.Pattern[str]:
    """Return a pattern for a well-formed line. Its group is set if the last cell's quote is still open."""
    escaped = re.escape(delimiter)
    cell = f'(?: *+"{_QUOTED_TEXT}" *+|(?! *+")[^{escaped}\n]*+)'
    return re.compile(f'(?:{cell}{escaped})*+(?:{cell}|( *+"{_QUOTED_TEXT}))')


def _join_quoted_lines(
    lines: Iterator[NumberedLine], delimiter: str, is_row: Callable[[list[str]], bool]
) -> Iterator[NumberedLine]:
    """Yield `lines`, joining those that one quoted cell spans. Two lines for which `is_row` holds are never joined."""
    row_pattern = _compile_row_pattern(delimiter)
    lookahead: deque[NumberedLine] = deque()
    while line := (lookahead.popleft() if lookahead else next(lines, None)):
        line_number, text = line
        match = row_pattern.fullmatch(text) if '"' in text else None
        if match and match[1]:
            is_complete_row = is_row(split_cells(text, delimiter))
            for offset in range(MAX_LINES_PER_CELL):
                if offset == len(lookahead):
                    lookahead.extend(islice(lines, 1))
                if offset == len(lookahead):
                    break
                next_text = lookahead[offset][1]
                match = row_pattern.fullmatch('"' + next_text)  # the quote is open at the start of this line
                if not match or (is_complete_row and is_row(split_cells(next_text, delimiter))):
                    break
                if not match[1]:
                    text = "\n".join([text, *(lookahead.popleft()[1] for _ in range(offset + 1))])
                    break
        yield line_number, text
