"""The class names and prompt templates that a data set's splits share, and the numbering of their labels."""

import hashlib
import re
import runpy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from loopclip.bank.sources.filesystem import read_nonempty_lines, to_absolute_path
from loopclip.bank.sources.label_mapping import (
    LabelMapping,
    are_integers,
    describe_mapping,
    fold_label,
    map_labels_by_rank,
    match_names,
    sort_labels,
)
from loopclip.bank.sources.records import UNLABELED, Record, Scalar, ScanContext, Source, SplitListing
from loopclip.runtime.errors import UserError

# CLIP's prompts for CIFAR-10 and CIFAR-100, in its order.
CIFAR_TEMPLATES = tuple(
    template
    for article in ("a", "the")
    for template in (
        *(
            f"a {adjective}photo of {article} {{c}}."
            for adjective in ("", "blurry ", "black and white ", "low contrast ", "high contrast ", "bad ", "good ")
        ),
        *(f"a photo of {article} {size} {{c}}." for size in ("small", "big")),
    )
)
MAX_ENSEMBLE_CLASS_COUNT = 1_000  # ImageNet's count. By default, the teacher embeds 80 prompts for each class
SINGLE_TEMPLATE = "a photo of a {c}."
_CIFAR_SIGNATURES = {(10, "airplane", "automobile"), (100, "apple", "aquarium fish")}  # class count, first two names


@dataclass(frozen=True)
class ClassSet:
    names: tuple[str, ...] = ()
    templates: tuple[str, ...] = ()
    index_by_label: Mapping[str, int] = field(default_factory=dict)  # keyed by the label as the source wrote it


def build_class_set(source_path: Path, listings: Sequence[SplitListing], context: ScanContext) -> ClassSet:
    """Number the labels of all `listings` together, and choose their class names and prompt templates."""
    declared_names = _get_declared_names(source_path, listings)
    label_set = {label for listing in listings for label in listing.label_counts}
    if declared_names or label_set != {UNLABELED, "1"}:  # -1 and 1 are common labels for two classes
        label_set.discard(UNLABELED)
    if not label_set:
        return ClassSet()
    labels = sort_labels(list(label_set))
    _check_label_spellings(source_path, labels)
    if are_integers(labels) and re.search(r"imagenet[-_]?v2", "/".join(source_path.parts[-2:]), re.IGNORECASE):
        declared_names = declared_names or load_imagenet_class_names()
    if context.class_names:
        mapping = _match_custom_names(source_path, labels, declared_names, listings, context)
    elif declared_names:
        mapping = match_names(source_path, labels, declared_names, is_zero_based=True)
    else:
        has_captions = any(listing.caption_count for listing in listings)
        mapping = map_labels_by_rank(labels, _strip_number_prefixes(labels, has_captions))
    names = tuple(name.replace("_", " ") for name in _resolve_wordnet_ids(source_path, mapping.names))
    return ClassSet(names, _select_templates(source_path, names, listings, context), mapping.index_by_label)


def build_source(name: str, listing: SplitListing, class_set: ClassSet) -> Source:
    """Create the source `name` from `listing`, with its labels numbered by `class_set`."""
    labeled_count = sum(count for label, count in listing.label_counts.items() if label in class_set.index_by_label)
    if not labeled_count:  # such as a test split whose labels are withheld
        class_set = ClassSet()

    def iterate_records(start: int = 0) -> Iterator[Record]:
        for raw_record in listing.iterate_records(start):
            yield Record(
                key=raw_record.key,
                image=raw_record.image,
                label=class_set.index_by_label.get(raw_record.label or ""),
                captions=raw_record.captions,
                columns=_cast_columns(raw_record.columns, listing.column_types),
                lacks_caption=bool(listing.caption_count) and not raw_record.captions,
                other_rows=tuple(_cast_columns(row, listing.column_types) for row in raw_record.other_rows),
            )

    return Source(
        name=name,
        image_count=listing.image_count,
        fingerprint=_compute_metadata_fingerprint(listing.metadata_hash, class_set),
        iterate_records=iterate_records,
        columns=tuple(listing.column_types),
        classes=class_set.names,
        templates=class_set.templates,
        shard_paths=listing.shard_paths,
        caption_count=listing.caption_count,
        captioned_image_count=listing.captioned_image_count,
        labeled_image_count=labeled_count,
        sampling_factor=listing.sampling_factor,
    )


def read_templates(path: Path) -> tuple[str, ...]:
    """Read one prompt template from each line of `path`, where `{c}` or `{}` is the placeholder for the class."""
    templates = tuple(line.replace("{}", "{c}") for line in read_nonempty_lines(path))
    for template in templates or ("",):
        if "{c}" not in template or re.search("[{}]", template.replace("{c}", "")):
            raise UserError(
                f"{path} has the prompt {template!r}. Each line needs {{c}} for the class and no other "
                "braces, as in 'a photo of a {c}.'"
            )
    return templates


def get_default_templates() -> tuple[str, ...]:
    """Return OpenAI's 80 prompt templates for ImageNet."""
    return tuple(template("{c}") for template in _load_open_clip_metadata()["OPENAI_IMAGENET_TEMPLATES"])


def load_imagenet_class_names() -> tuple[str, ...]:
    return tuple(_load_open_clip_metadata()["IMAGENET_CLASSNAMES"])


@cache
def load_wordnet_names() -> dict[str, str]:
    """Map each WordNet id to open_clip's name for one of ImageNet's 1,000 classes, or else to its first lemma."""
    info_directory = _find_package_directory("timm") / "data" / "_info"
    lines = (info_directory / "imagenet_synset_to_lemma.txt").read_text(encoding="utf-8").splitlines()
    first_lemmas = {synset: lemmas.split(",")[0] for synset, _, lemmas in (line.partition("\t") for line in lines)}
    imagenet_synsets = (info_directory / "imagenet_synsets.txt").read_text().split()
    return first_lemmas | dict(zip(imagenet_synsets, load_imagenet_class_names(), strict=True))


def _compute_metadata_fingerprint(metadata_hash: str, class_set: ClassSet) -> str:
    """Hash `metadata_hash` with `class_set`. Banks store fingerprints, so the hashed text must never change."""
    classes_text = f"names={class_set.names!a}, templates={class_set.templates!a}, index={class_set.index_by_label!a}"
    return hashlib.sha256(f"({metadata_hash!a}, Classes({classes_text}))".encode()).hexdigest()


def _cast_columns(values: Mapping[str, Scalar], column_types: Mapping[str, type]) -> dict[str, Scalar]:
    return {
        column: None if values.get(column) is None else column_type(values[column])
        for column, column_type in column_types.items()
    }


def _get_declared_names(source_path: Path, listings: Sequence[SplitListing]) -> tuple[str, ...]:
    """Return the class names that the format of `listings` declares, or () if it declares none."""
    name_lists = {listing.class_names for listing in listings if listing.class_names}
    if len(name_lists) > 1:
        raise UserError(f"The splits of {source_path} name their classes differently. Pass each split separately.")
    names = next(iter(name_lists), ())
    # Hugging Face's ImageNet gives whole synonym lists, which make poor prompts.
    return load_imagenet_class_names() if len(names) == 1000 and names[0] == "tench, Tinca tinca" else names


def _match_custom_names(
    source_path: Path,
    labels: Sequence[str],
    declared_names: Sequence[str],
    listings: Sequence[SplitListing],
    context: ScanContext,
) -> LabelMapping:
    """Match `labels` to the names in the --class-names file, which replace any `declared_names`."""
    names = read_nonempty_lines(to_absolute_path(context.class_names or ""))
    if not names:
        raise UserError(f"{context.class_names} is empty. Put one class name on each line.")
    if declared_names and len(declared_names) != len(names):
        raise UserError(
            f"{source_path} names its own {len(declared_names):,} classes, and --class-names has {len(names):,}. That "
            "option applies to every source of a command: leave it out, and add the source that needs it with "
            "`bank add`."
        )
    try:
        mapping = match_names(source_path, labels, names, is_zero_based=bool(declared_names))
    except UserError:
        if all(listing.sampling_factor == 1 for listing in listings):
            raise
        context.log_once(
            f"--class-names does not fit the labels in this sample of {source_path}. A build reads them all."
        )
        return map_labels_by_rank(labels, labels)
    context.log_once(f"The classes of {source_path.name} are: {describe_mapping(mapping)}.")
    return mapping


def _strip_number_prefixes(labels: Sequence[str], has_captions: bool) -> Sequence[str]:
    """Strip the number from `labels` such as CUB's `001.Albatross`, if all have one.

    With `has_captions`, also strip kohya's repeat count, as in `10_teapot`.
    """
    prefix_pattern = re.compile(r"^(\d{3}\.|\d+_)" if has_captions else r"^\d{3}\.")
    names = [prefix_pattern.sub("", label) for label in labels if prefix_pattern.match(label)]
    return names if len(set(names)) == len(labels) and all(name[:1].isalpha() for name in names) else labels


def _check_label_spellings(source_path: Path, labels: Sequence[str]) -> None:
    """Reject two `labels` that are spellings of one name. With one prompt, their zero-shot score would be halved."""
    first_spellings: dict[str, str] = {}
    for label in labels:
        first_spelling = first_spellings.setdefault(fold_label(label), label)
        if first_spelling != label:
            raise UserError(f"{source_path} has the labels {first_spelling!r} and {label!r}. Spell each class one way.")


def _resolve_wordnet_ids(source_path: Path, names: Sequence[str]) -> Sequence[str]:
    """Replace `names` by English names if all of them are WordNet ids, such as n01440764."""
    if not all(re.fullmatch(r"n\d{8}", name) for name in names):
        return names
    try:
        return [load_wordnet_names()[name] for name in names]
    except KeyError as error:
        raise UserError(
            f"{source_path} has the unknown WordNet id {error}. Give --class-names a line for each id, with the id and "
            f"then its name, as in '{names[0]},NAME'."
        ) from error


def _select_templates(
    source_path: Path, names: tuple[str, ...], listings: Sequence[SplitListing], context: ScanContext
) -> tuple[str, ...]:
    """Return the templates of --prompts, or else those of `listings`, or else a default for the class `names`."""
    if context.prompts:
        return read_templates(to_absolute_path(context.prompts))
    if listings[0].templates:
        return listings[0].templates
    if not context.class_names and not any(character.isalpha() for name in names for character in name):
        return ()
    if len(names) > MAX_ENSEMBLE_CLASS_COUNT:
        context.log_once(
            f"{source_path.name} has over {MAX_ENSEMBLE_CLASS_COUNT:,} classes, so each gets the one prompt "
            f"{SINGLE_TEMPLATE!r} For others, pass --prompts. If they are not classes, pass --label-column none."
        )
        return (SINGLE_TEMPLATE,)
    if (len(names), *names[:2]) in _CIFAR_SIGNATURES or "cifar" in source_path.name.lower():
        return CIFAR_TEMPLATES
    return get_default_templates()


@cache
def _load_open_clip_metadata() -> dict[str, Any]:
    return runpy.run_path(str(_find_package_directory("open_clip") / "zero_shot_metadata.py"))


def _find_package_directory(package_name: str) -> Path:
    """Locate `package_name` without importing it. open_clip and timm import torch, which is too slow for a preview."""
    spec = find_spec(package_name)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent
