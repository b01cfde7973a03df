"""Planning the parts of a revision as tasks, which jobs and repairs run."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count, groupby
from typing import NamedTuple

from loopclip.bank.sources import Record, Source
from loopclip.bank.store.manifest import Part
from loopclip.bank.store.reader import Bank
from loopclip.bank.write.cursor import Cursor
from loopclip.bank.write.extractor import Extractor
from loopclip.bank.write.part_writer import write_dead_links
from loopclip.bank.write.pipeline import WorkStream, write_parts
from loopclip.bank.write.text_files import NewTexts
from loopclip.runtime.console import Progress
from loopclip.runtime.errors import UserError

# The first parts are small, so that an interrupted slow machine loses little. Later ones are large, to keep files few.
SMALL_PART_SIZE = 512
SMALL_PART_COUNT = 32
LARGE_PART_SIZE = 8192
# Training memory-maps every part, and a process has a limited number of mappings.
TARGET_PARTS_PER_SOURCE = 256
MAX_PART_SIZE = 65_536


class PartTask(NamedTuple):
    name: str
    item_count: int  # images or texts
    create_work: Callable[[Extractor, Progress], WorkStream] | None = None  # None if it stores new samples
    source_id: int | None = None  # of those samples
    read_records: Callable[[], Iterable[Record]] = tuple
    added_view_indices: range = range(0)  # that it adds to stored samples
    is_text_part: bool = False


def plan_revision_tasks(bank: Bank, sources: Mapping[int, Source], new_texts: NewTexts | None) -> list[PartTask]:
    """Return a task for each part that the revision `bank` adds, in manifest order, which is also the order to run.

    `sources` is keyed by source ID. A repair may lack a source or `new_texts`: their tasks then raise when they run.
    """
    tasks = []
    for source_id in bank.added_source_ids:
        entry = bank.manifest.sources[source_id]
        source = sources.get(source_id)
        cursor = Cursor(source.iterate_records) if source else None
        for name, start, size in _divide_into_parts(f"part-{source_id:03}-", entry.count):
            read_records = partial(_read_records, name, entry.name, cursor, start, size)
            tasks.append(PartTask(name, size, source_id=source_id, read_records=read_records))
        if source and source.dead_link_readers:
            name = f"dead-links-{source_id}"
            tasks.append(PartTask(name, 0, partial(_list_dead_links, name, source, entry.name)))
        if entry.classes and entry.templates and bank.teacher.has_text:
            name = f"prompts-{source_id}"
            tasks.append(PartTask(name, 0, partial(_extract_prompts, name, source_id)))
    if bank.added_texts:
        for name, start, size in _divide_into_parts(bank.added_texts.part_prefix, bank.added_texts.count):
            tasks.append(PartTask(name, size, partial(_extract_texts, name, start, size, new_texts), is_text_part=True))
    previous = bank.previous_revision
    if previous is None or bank.revision.restores:
        return tasks
    for part in previous.training_parts:
        stored_view_count = next(index for index in count() if not previous.has_array(part, f"view{index}_pooled"))
        view_indices = range(stored_view_count, bank.revision.views)
        if view_indices:
            name = f"{part.name}-views-{bank.revision.views}"
            create_work = partial(_extract_added_views, name, part, view_indices)
            tasks.append(PartTask(name, part.rows, create_work, added_view_indices=view_indices))
    for part in previous.used_parts:
        if not previous.has_array(part, "signature"):
            name = f"{part.name}-signatures"
            tasks.append(PartTask(name, part.rows, partial(_compute_perceptual_hashes, name, part)))
    return tasks


def run_tasks(
    tasks: Sequence[PartTask], extractor: Extractor, progress: Progress, on_part_written: Callable[[Part], None]
) -> None:
    """Run `tasks`. `on_part_written` receives each completed part, in order, on another thread."""
    if not tasks:
        return
    with extractor.pool.start_workers():
        write_parts(_iterate_work(tasks, extractor, progress), on_part_written, extractor.pool.finalizer_count)


def _iterate_work(tasks: Sequence[PartTask], extractor: Extractor, progress: Progress) -> WorkStream:
    for source_id, task_group in groupby(tasks, lambda task: task.source_id):
        group = list(task_group)
        if source_id is None:
            for task in group:
                assert task.create_work is not None
                yield from task.create_work(extractor, progress)
            continue
        # The workers take all parts of a source as one stream, so they do not run dry at the end of each.
        progress.title = extractor.manifest.sources[source_id].name
        parts = extractor.pool.prepare_parts(source_id, (task.read_records() for task in group))
        for task, chunks in zip(group, parts, strict=True):
            yield from extractor.extract_samples(task.name, source_id, chunks, progress)


def _divide_into_parts(name_prefix: str, item_count: int) -> Iterator[tuple[str, int, int]]:
    """Yield the name, start and size of each part of `item_count` items."""
    large_part_size = min(max(LARGE_PART_SIZE, item_count // TARGET_PARTS_PER_SOURCE), MAX_PART_SIZE)
    start = 0
    part_index = 0
    while start < item_count:
        size = min(SMALL_PART_SIZE if part_index < SMALL_PART_COUNT else large_part_size, item_count - start)
        yield f"{name_prefix}{part_index:06}", start, size
        start += size
        part_index += 1


def _make_missing_input_error(part_name: str, input_description: str) -> UserError:
    return UserError(
        f"Repairing {part_name} needs {input_description} as it was when it was added. Repeat the command that added "
        "it, or restore the bank from a copy."
    )


def _read_records(
    name: str, source_name: str, cursor: Cursor[Record] | None, start: int, size: int
) -> Iterator[Record]:
    if cursor is None:
        raise _make_missing_input_error(name, f"the source {source_name}")
    return cursor.read_range(start, size)


def _list_dead_links(name: str, source: Source, key_prefix: str, extractor: Extractor, _: Progress) -> WorkStream:
    yield partial(write_dead_links, extractor.output_directory, name, source, key_prefix)


def _extract_prompts(name: str, source_id: int, extractor: Extractor, progress: Progress) -> WorkStream:
    return extractor.extract_prompts(name, source_id, progress)


def _extract_texts(
    name: str, start: int, size: int, new_texts: NewTexts | None, extractor: Extractor, progress: Progress
) -> WorkStream:
    if new_texts is None:
        raise _make_missing_input_error(name, "the list of --texts")
    progress.title = "texts"
    return new_texts.extract_part(name, start, size, extractor, progress)


def _extract_added_views(
    name: str, part: Part, view_indices: range, extractor: Extractor, progress: Progress
) -> WorkStream:
    progress.title = "more views"
    return extractor.extract_added_views(name, part, view_indices, progress)


def _compute_perceptual_hashes(name: str, part: Part, extractor: Extractor, progress: Progress) -> WorkStream:
    progress.title = "perceptual hashes"
    return extractor.compute_perceptual_hashes(name, part, progress)
