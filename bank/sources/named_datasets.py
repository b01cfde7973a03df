"""Support for specific data sets: downloads by name, and the split files of COCO, Karpathy, CoOp and FGVC-Aircraft."""

import posixpath
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from loopclip.bank.sources.cell_values import parse_captions, parse_split
from loopclip.bank.sources.filesystem import get_cache_directory, read_nonempty_lines
from loopclip.bank.sources.image_paths import get_image_directories, list_image_files
from loopclip.bank.sources.json_reader import iterate_coco_rows, load_json, make_unknown_json_error
from loopclip.bank.sources.records import RawRecord, ScanContext, SplitListings
from loopclip.runtime.console import log_info
from loopclip.runtime.errors import UserError

# huggingface_hub downloads the Hugging Face repositories, and torchvision downloads Imagenette.
DATASET_ORIGINS = {"imagenette": "fast.ai", "cifar10": "uoft-cs/cifar10", "cifar100": "uoft-cs/cifar100"}
COOP_IMAGE_DIRECTORIES = ("images", "101_ObjectCategories", "2750", "jpg", "SUN397", "UCF-101-midframes", "")
# CoOp's template for each data set, keyed by the last word of its split file's name.
COOP_TEMPLATES = {
    "oxfordpets": "a photo of a {c}, a type of pet.",
    "oxfordflowers": "a photo of a {c}, a type of flower.",
    "food101": "a photo of {c}, a type of food.",
    "describabletextures": "{c} texture.",
    "eurosat": "a centered satellite photo of {c}.",
    "ucf101": "a photo of a person doing {c}.",
}
AIRCRAFT_CLASSES_FILENAME = "variants.txt"
AIRCRAFT_TEMPLATES = ("a photo of a {c}, a type of aircraft.", "a photo of the {c}, a type of aircraft.")


def download_dataset(name: str) -> Path:
    """Download the data set `name`, a key of DATASET_ORIGINS, unless it is cached. Returns its root directory."""
    try:
        return _download_imagenette() if name == "imagenette" else _download_hub_parquet(DATASET_ORIGINS[name])
    except Exception as error:  # each library and HTTP client has its own exception types
        # huggingface_hub reports a 403 as a connection error, with the status in `__cause__`.
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise UserError(
            f"The download of {name} from {DATASET_ORIGINS[name]} was refused or failed: {cause}\n"
            "Pass --data with a directory of images, such as a copy fetched on another machine."
        ) from error


def list_known_json(path: Path, context: ScanContext) -> SplitListings | None:
    """List `path` if it holds COCO captions or a Karpathy or CoOp split. Returns None for any other JSON file."""
    document = load_json(path)
    if not isinstance(document, dict):
        return None
    try:
        if "images" not in document:
            return _list_coop(path, document, context) if "train" in document else None
        if "annotations" in document:
            records = _iterate_coco_records(document)
        elif any("sentences" in image for image in document["images"]):
            records = _iterate_karpathy_records(document)
        else:
            return None
        return list_image_files(path, records, get_image_directories(context, _get_coco_directories(path)), context)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise make_unknown_json_error(path, error) from error


def list_aircraft(path: Path, context: ScanContext) -> SplitListings:
    """List `path`, an images_variant_*.txt of FGVC-Aircraft. Each line has an image id, a space and a class name."""
    rows = (line.partition(" ") for line in read_nonempty_lines(path))
    records = (RawRecord(f"{image_id}.jpg", label=label) for image_id, _, label in rows)
    listing = list_image_files(path, records, get_image_directories(context, [path.parent / "images"]), context)[""]
    class_names = read_nonempty_lines(path.parent / AIRCRAFT_CLASSES_FILENAME)
    return {"": replace(listing, class_names=class_names, templates=AIRCRAFT_TEMPLATES)}


def _list_coop(path: Path, document: dict[str, Any], context: ScanContext) -> SplitListings:
    """List `document`, a split_zhou_*.json of CoOp at `path`. Each split is a list of [path, label, class name]."""
    rows_by_split = {split: document[split] for split in ("train", "val", "test") if document.get(split)}
    classes = sorted({(int(label), str(name)) for rows in rows_by_split.values() for _, label, name in rows})
    if [label for label, _ in classes] != list(range(len(classes))):
        raise UserError(f"{path} does not give each label from 0 up exactly one class name. Correct its rows.")
    template = COOP_TEMPLATES.get(path.stem.rpartition("_")[2].lower(), "a photo of a {c}.")
    directories = get_image_directories(context, [path.parent / name for name in COOP_IMAGE_DIRECTORIES])
    records = (
        RawRecord(key, label=str(label), split=split) for split, rows in rows_by_split.items() for key, label, _ in rows
    )
    return {
        split: replace(listing, class_names=tuple(name for _, name in classes), templates=(template,))
        for split, listing in list_image_files(path, records, directories, context).items()
    }


def _iterate_coco_records(document: dict[str, Any]) -> Iterator[RawRecord]:
    for row in iterate_coco_rows(document):
        yield RawRecord(posixpath.normpath(row["image"]), captions=parse_captions(row.get("caption")))


def _iterate_karpathy_records(document: dict[str, Any]) -> Iterator[RawRecord]:
    for image in document["images"]:
        key = posixpath.join(image.get("filepath", ""), image["filename"])
        yield RawRecord(key, captions=parse_captions(image["sentences"]), split=parse_split(image["split"]))


def _get_coco_directories(path: Path) -> Sequence[Path]:
    """Return the directories in which COCO and Flickr keep the images of the annotation file at `path`."""
    release_match = re.search(r"(train|val|test)\d{4}", path.name)
    names = [release_match[0]] if release_match else ["val2014", "flickr30k-images", "Flicker8k_Dataset"]
    parents = [parent / name for parent in (path.parent, path.parent.parent) for name in ("", "images", "Images")]
    return [parent / name for name in (*names, "") for parent in parents]


def _download_imagenette() -> Path:
    cache_directory = get_cache_directory()
    dataset_directory = cache_directory / "imagenette"
    cache_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(cache_directory / "imagenette.lock"):
        if not dataset_directory.exists():
            from torchvision.datasets import Imagenette

            log_info(f"Downloading imagenette to {dataset_directory}")
            # torchvision would treat a partly extracted directory as complete.
            with tempfile.TemporaryDirectory(dir=cache_directory) as temporary_directory:
                Imagenette(temporary_directory, size="320px", download=True)
                (Path(temporary_directory) / "imagenette2-320").rename(dataset_directory)
    return dataset_directory


def _download_hub_parquet(repository: str) -> Path:
    from huggingface_hub import snapshot_download

    snapshot_directory = Path(snapshot_download(repository, repo_type="dataset", allow_patterns="*.parquet"))
    for shard_path in snapshot_directory.rglob("train-*.parquet"):
        return shard_path.parent
    raise FileNotFoundError(f"{snapshot_directory} has no train-*.parquet")
