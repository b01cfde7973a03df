"""Recording the location and options of a source in the manifest, and scanning it with those options again."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from loopclip.bank.sources import Source, SourceOptions, named_datasets, scan_splits
from loopclip.bank.sources.filesystem import read_nonempty_lines, to_absolute_path
from loopclip.bank.store.manifest import StoredSourceOptions
from loopclip.runtime.seeding import hash_json

FILE_OPTIONS = ("class_names", "prompts")  # stored as their lines, because the files can be moved or reused


def hash_location(spec: str) -> str:
    """Hash the absolute path, URL or data set name `spec`. A URL can contain credentials, so it is not stored."""
    if "://" in spec or (spec in named_datasets.DATASET_ORIGINS and not Path(spec).exists()):
        return hash_json(spec.rstrip("/"))
    path = to_absolute_path(spec)
    # Version control tools link a file to a target that changes with its content, so only directories are resolved.
    return hash_json(str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name))


def to_stored_options(options: SourceOptions) -> StoredSourceOptions:
    """Convert `options` to a form that depends neither on the working directory nor on other files."""
    values = {name: getattr(options, name) for name in StoredSourceOptions.model_fields}
    for name in FILE_OPTIONS:
        # A pipe can be read only once.
        is_file = values[name] and to_absolute_path(values[name]).is_file()
        values[name] = read_nonempty_lines(to_absolute_path(values[name])) if is_file else None
    images = os.fspath(options.images or "")
    if "://" in images:
        may_have_credentials = "@" in images or "?" in images
        images = "" if may_have_credentials else images
    elif images and to_absolute_path(images).is_dir():  # otherwise it is relative to the table
        images = str(to_absolute_path(images))
    return StoredSourceOptions.model_validate(values | {"images": images or None})


def get_omitted_options(
    stored_options: StoredSourceOptions, options: SourceOptions
) -> dict[str, str | tuple[str, ...]]:
    """Return the values of `stored_options` for which `options` has none."""
    return {name: value for name, value in stored_options if value is not None and not getattr(options, name)}


def drop_missing_image_directory(stored_options: StoredSourceOptions) -> StoredSourceOptions:
    """Return `stored_options` without --images if that directory is gone, as after a move of the source."""
    if stored_options.images and Path(stored_options.images).is_absolute() and not Path(stored_options.images).is_dir():
        return stored_options.model_copy(update={"images": None})
    return stored_options


def format_flags(option_names: list[str]) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in option_names)


def scan_with_stored_options(
    spec: str, options: SourceOptions, stored_options: StoredSourceOptions
) -> tuple[dict[str, Source], StoredSourceOptions]:
    """Scan the splits of `spec`, taking each option that `options` omits from `stored_options`.

    Also returns the options that were used.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, value in get_omitted_options(stored_options, options).items():
            if isinstance(value, tuple):
                path = Path(temporary_directory, f"stored_{name}.txt")
                path.write_text("\n".join(value), encoding="utf-8")
                value = str(path)
            options = replace(options, **{name: value})
        return scan_splits(spec, options), to_stored_options(options)
