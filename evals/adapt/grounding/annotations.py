"""Readers of phrases and their boxes: REFER, TransVG's split files, Flickr30k Entities and tables."""

import json
import math
import pickle
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from loopclip.bank.sources.columns import find_columns, normalize_column_name
from loopclip.bank.sources.filesystem import (
    TABLE_SUFFIXES,
    is_hidden_or_system_file,
    is_image_name,
    normalize_split_name,
    read_nonempty_lines,
    to_absolute_path,
    wrap_read_errors,
)
from loopclip.bank.sources.image_paths import get_image_directories, parse_image_path, select_image_directory
from loopclip.bank.sources.records import SourceOptions
from loopclip.bank.sources.tables import open_table
from loopclip.runtime.errors import UserError
from loopclip.runtime.safe_load import load_torch_file_safely

MAX_FILE_BYTES = 2**30
MAX_ARCHIVE_MEMBER_BYTES = 2**20
PHRASE_COLUMNS = ("phrase", "expression", "sentence", "text", "caption")
VOC_EDGE_NAMES = ("xmin", "ymin", "xmax", "ymax")
XYXY_COLUMNS = (("x0", "y0", "x1", "y1"), ("x1", "y1", "x2", "y2"), VOC_EDGE_NAMES, ("left", "top", "right", "bottom"))
XYWH_COLUMNS = (("x", "y", "w", "h"), ("x", "y", "width", "height"))
IMAGE_SUBDIRECTORIES = (
    "",
    "images",
    "train2014",
    "images/train2014",
    "images/mscoco/images/train2014",
    "flickr30k-images",
)

Box = tuple[float, float, float, float]  # x0, y0, x1, y1, in pixels


class Phrase(NamedTuple):
    """A text and the box that it describes in an image."""

    image_path: Path
    text: str
    box: Box
    image_size: tuple[float, float] | None = None  # of the annotated image, if it may differ from the file's
    split: str = ""


def read_phrases(data_path: str, options: SourceOptions, box_format: str | None) -> dict[str, list[Phrase]]:
    """Read the annotations at `data_path`, grouped by split: `train`, `val` and one or more test splits.

    `box_format` (xyxy or xywh) is needed only for a table with a single box column.
    """
    path = to_absolute_path(data_path)
    if not path.exists():
        raise UserError(f"--data {data_path}: there is no file or directory {path}.")
    directory = path if path.is_dir() else path.parent
    default_directories = [parent / name for parent in (directory, directory.parent) for name in IMAGE_SUBDIRECTORIES]
    image_directories = get_image_directories(options, default_directories)
    with wrap_read_errors(path):
        try:
            phrases = list(_read_any_format(path, image_directories, options, box_format))
        except (pickle.UnpicklingError, ElementTree.ParseError, tarfile.TarError, EOFError, RuntimeError) as error:
            cause = "it holds more than plain data" if isinstance(error, pickle.UnpicklingError) else error
            raise UserError(f"{path} cannot be read as annotations: {cause}.") from error
        except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
            raise UserError(f"{path} does not have a format that docs/adapt.md describes: {error!r}.") from error
    if not phrases:
        raise UserError(f"{path} holds no phrase with a box. docs/adapt.md lists the formats.")
    sampled_paths = [phrase.image_path.as_posix() for phrase in phrases[:: len(phrases) // 200 + 1]]
    image_directory = select_image_directory(path, image_directories, sampled_paths)
    phrases = [phrase._replace(image_path=image_directory / phrase.image_path) for phrase in phrases]
    return _group_by_split(path, phrases)


def _group_by_split(path: Path, phrases: list[Phrase]) -> dict[str, list[Phrase]]:
    """Group `phrases` by split. A missing validation or test split takes a tenth of the training images."""
    split_names = [normalize_split_name(phrase.split or "train") or phrase.split for phrase in phrases]
    present_splits = set(split_names)
    unknown_splits = [name for name in present_splits if not re.fullmatch(r"train|val|test\w*", name, re.IGNORECASE)]
    if unknown_splits:
        raise UserError(f"{path} has the split {min(unknown_splits)!r}. Use train, val, test, or a name such as testA.")
    bucket_to_split = {}  # a bucket is the hash of a file name, modulo 10
    if "val" not in present_splits:
        bucket_to_split[0] = "val"
    if present_splits <= {"train", "val"}:
        bucket_to_split[1] = "test"
    splits = defaultdict(list)
    for phrase, split in zip(phrases, split_names, strict=True):
        if split == "train":
            split = bucket_to_split.get(zlib.crc32(phrase.image_path.name.encode()) % 10, split)
        splits[split].append(phrase)
    if not (splits["train"] and splits["val"] and len(splits) > 2):
        raise UserError(f"{path} has too few images for a training, a validation and a test split. Add images.")
    return dict(splits)


def _read_any_format(
    path: Path, image_directories: Sequence[Path], options: SourceOptions, box_format: str | None
) -> Iterable[Phrase]:
    """Detect the format of `path` and read its phrases, whose image paths are relative."""
    if (path / "Sentences").is_dir() or path.name.endswith((".tar.gz", ".tgz", ".tar")):
        return _read_flickr_entities(path, image_directories)
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if not is_hidden_or_system_file(file.name))
    refer_files = [file for file in files if re.fullmatch(r"refs\(.*\)\.p", file.name)]
    if refer_files:  # UNC's and UMD's splits are the standard ones, so they take precedence over Google's
        return _read_refer(min(refer_files, key=lambda file: "google" in file.name))
    transvg_files = [file for file in files if file.suffix == ".pth" and file.stem != "corpus"]
    if transvg_files:
        split_files = [file for file in transvg_files if not file.stem.endswith("trainval")]
        return (phrase for file in split_files for phrase in _read_transvg(file))
    table_files = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES]
    return (phrase for file in table_files for phrase in _read_table(file, image_directories[0], options, box_format))


def _parse_box(values: Iterable[Any], is_xywh: bool) -> Box:
    """Convert four `values` to corners. The last two are a width and a height if `is_xywh`."""
    x0, y0, x1, y1 = map(float, values)
    box = (x0, y0, x0 + x1, y0 + y1) if is_xywh else (x0, y0, x1, y1)
    if not (all(map(math.isfinite, box)) and box[0] <= box[2] and box[1] <= box[3]):
        raise ValueError(f"{(x0, y0, x1, y1)} is not a box")
    return box


def _check_file_size(path: Path) -> None:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is over 1 GiB, the limit for an annotation file. Check --data.")


class _PlainDataUnpickler(pickle.Unpickler):
    """Refuses every class and function, so that a pickle cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"{module}.{name}")


def _read_refer(path: Path) -> Iterator[Phrase]:
    _check_file_size(path)
    with path.open("rb") as file:
        references = _PlainDataUnpickler(file, encoding="utf-8").load()
    instances_path = path.parent / "instances.json"
    _check_file_size(instances_path)
    instances = json.loads(instances_path.read_bytes())
    filenames = {image["id"]: image["file_name"] for image in instances["images"]}
    boxes = {annotation["id"]: annotation["bbox"] for annotation in instances["annotations"]}
    for reference in references:
        image_path = Path(filenames[reference["image_id"]])
        box = _parse_box(boxes[reference["ann_id"]], is_xywh=True)
        for sentence in reference["sentences"]:
            yield Phrase(image_path, sentence["sent"], box, split=reference["split"])


def _read_transvg(path: Path) -> Iterator[Phrase]:
    _check_file_size(path)
    rows = load_torch_file_safely(path)  # some of these files hold boxes as NumPy numbers
    dataset, _, split = path.stem.rpartition("_")
    if dataset not in ("unc", "unc+", "gref", "gref_umd", "referit", "flickr"):
        raise UserError(f"The name of {path} does not give its box format. Keep TransVG's names, as in unc_train.pth.")
    is_xywh = dataset not in ("referit", "flickr")
    for row in rows:
        filename, box, text = row if dataset == "flickr" else (row[0], *row[2:4])
        yield Phrase(Path(filename), text, _parse_box(box, is_xywh), split=split)


def _read_flickr_entities(path: Path, image_directories: Sequence[Path]) -> Iterator[Phrase]:
    """Read Flickr30k Entities from `path`. A phrase with several boxes gets the box that encloses them."""
    files = dict(_iterate_entity_files(path))
    directory = path if path.is_dir() else path.parent
    id_to_split = {
        image_id: split
        for split in ("train", "val", "test")
        if (directory / f"{split}.txt").exists()
        for image_id in read_nonempty_lines(directory / f"{split}.txt")
    }
    filenames = sorted(
        file.name
        for image_directory in image_directories
        if image_directory.is_dir()
        for file in image_directory.iterdir()
        if is_image_name(file.name)
    )
    id_to_filename = {re.split("[_.]", filename)[0]: filename for filename in filenames}
    for image_id in sorted(name.removesuffix(".txt") for name in files if name.endswith(".txt")):
        annotation = ElementTree.fromstring(files[f"{image_id}.xml"])
        width, height = (float(annotation.findtext(f"size/{side}", "")) for side in ("width", "height"))
        boxes = _parse_entity_boxes(annotation)
        image_path = Path(id_to_filename.get(image_id, f"{image_id}.jpg"))
        sentences = files[f"{image_id}.txt"].decode("utf-8-sig")
        for entity_id, text in re.findall(r"\[/EN#(\d+)/\S+ ([^][]+)\]", sentences):
            if entity_id in boxes:
                lefts, tops, rights, bottoms = zip(*boxes[entity_id], strict=True)
                box = _parse_box((min(lefts), min(tops), max(rights), max(bottoms)), is_xywh=False)
                yield Phrase(image_path, text, box, (width, height), id_to_split.get(image_id, ""))


def _parse_entity_boxes(annotation: ElementTree.Element) -> dict[str | None, list[Box]]:
    """Return the boxes in `annotation` by entity id."""
    boxes: dict[str | None, list[Box]] = defaultdict(list)
    for element in annotation.iterfind("object[bndbox]"):
        x0, y0, x1, y1 = (float(element.findtext(f"bndbox/{edge}", "")) for edge in VOC_EDGE_NAMES)
        for name in element.iterfind("name"):
            boxes[name.text].append((x0 - 1, y0 - 1, x1, y1))  # the file's coordinates are 1-based and inclusive
    return boxes


def _iterate_entity_files(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each sentence or annotation file in the directory or tar archive `path`."""
    pattern = re.compile(r"(^|/)(Sentences/\d+\.txt|Annotations/\d+\.xml)$")
    if path.is_dir():
        yield from ((file.name, file.read_bytes()) for file in path.glob("*/*") if pattern.search(file.as_posix()))
        return
    with path.open("rb") as file, tarfile.open(fileobj=file) as archive:
        for member in archive:
            if member.size > MAX_ARCHIVE_MEMBER_BYTES:
                raise UserError(f"{path} holds {member.name}, of over 1 MiB. Pass an archive of annotations alone.")
            member_file = archive.extractfile(member) if member.isreg() and pattern.search(member.name) else None
            if member_file:
                yield member.name.rpartition("/")[2], member_file.read()


def _read_table(path: Path, image_directory: Path, options: SourceOptions, box_format: str | None) -> Iterator[Phrase]:
    column_names, rows = open_table(path, image_directory, options)
    columns = {normalize_column_name(name): name for name in column_names}
    image_column = next(iter(find_columns("image", column_names, options.image_column)), None)
    text_candidates = [normalize_column_name(name) for name in (options.caption_column, *PHRASE_COLUMNS) if name]
    text_column = next((columns[name] for name in text_candidates if name in columns), None)
    edge_columns = next((group for group in XYXY_COLUMNS + XYWH_COLUMNS if columns.keys() >= set(group)), None)
    box_column = columns.get("box") or columns.get("bbox")
    if not (image_column and text_column and (edge_columns or box_column)):
        raise UserError(
            f"{path} needs the columns image, phrase, x0, y0, x1 and y1. It has {', '.join(column_names[:20])}."
        )
    if not edge_columns and box_format is None:
        raise UserError(
            f"{path}: the column {box_column} may end in a corner or in a size. Pass --box-format xyxy or xywh."
        )
    is_xywh = edge_columns in XYWH_COLUMNS if edge_columns else box_format == "xywh"
    max_coordinate = 0.0
    for line_number, row in rows:
        try:
            cells: Any = (
                [row.get(columns[edge]) for edge in edge_columns] if edge_columns else row.get(box_column or "")
            )
            box = _parse_box(re.findall(r"[^\s,;()\[\]]+", cells) if isinstance(cells, str) else cells, is_xywh)
            text = str(row.get(text_column) or "").strip()
            if not text:
                raise ValueError("there is no phrase")
            split = str(row.get(columns.get("split", "")) or normalize_split_name(path.stem) or "").strip()
            yield Phrase(Path(parse_image_path(row.get(image_column))), text, box, split=split)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{path}, line {line_number}: {error}. A row needs an image, a phrase, and numbers like 11.5."
            ) from error
        max_coordinate = max(max_coordinate, *box)
    if 0 < max_coordinate <= 1.5:
        raise UserError(f"{path} has box coordinates from 0 to 1. Give them in pixels.")
