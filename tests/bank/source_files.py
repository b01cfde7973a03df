"""Helpers that write source files and read them back. Listing a source decodes no image, so any bytes will do."""

import io
import json
import tarfile

from loopclip.bank.sources import SourceOptions, open_splits


def write_files(directory, paths=(), contents=()):
    """Write each of `paths` with its own path as content, and each item of `contents` as text or JSON."""
    for path, content in ({path: path for path in paths} | dict(contents)).items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return directory


def write_tar(path, members):
    """Write `members`, a dict or a list of (name, text or bytes) pairs in which names may repeat, to a tar file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def open_sources(path, **options):
    return open_splits(str(path), SourceOptions(**options))


def get_annotations(source, record):
    """Return the class name of `record`, if it has one, followed by its captions."""
    class_names = [] if record.label is None else [source.classes[record.label]]
    return [*class_names, *record.captions]
