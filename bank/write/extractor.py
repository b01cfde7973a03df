"""Running the teacher: the pipeline steps that write each kind of part."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from torch import Tensor

from loopclip.bank.packed_images import ViewRenderer
from loopclip.bank.perceptual_hash import load_perceptual_hashes
from loopclip.bank.store.arrays import ArrayWriter
from loopclip.bank.store.manifest import TRAIN, Part, sync_and_checksum
from loopclip.bank.store.reader import Bank, format_class_prompts, split_into_chunks
from loopclip.bank.teachers.base import Teacher
from loopclip.bank.teachers.encoder import PendingFeatures, TeacherEncoder
from loopclip.bank.write.commit import JobShard
from loopclip.bank.write.part_writer import SamplePartWriter, ViewPartWriter
from loopclip.bank.write.pipeline import PipelineStep, WorkStream
from loopclip.bank.write.preprocessing import FeatureLookup
from loopclip.bank.write.workers import (
    PreparedChunk,
    PreprocessingPool,
    TokenizedCaptions,
    WriterHandle,
    merge_captions,
)
from loopclip.runtime.compiler import has_compiler
from loopclip.runtime.console import Progress, log_info
from loopclip.runtime.device import DeviceContext, handle_out_of_memory
from loopclip.runtime.parallel import iterate_batches

TEXT_CHUNK_SIZE = 8192
PERCEPTUAL_HASH_CHUNK_SIZE = 512
BATCH_SIZE_WITHOUT_TEACHER = 64
MAX_MEAN_IMAGE_BYTES = 2 * 2**20  # decoded and encoded, over a full batch
# Compiling saves about 25 µs for each view of a ViT-B/16 on an H100. This count assumes that it takes 15 s.
MIN_COMPILED_VIEW_COUNT = 600_000


@dataclass(frozen=True)
class ExtractionOptions:
    """The settings of an extraction that are not stored in the bank."""

    device_context: DeviceContext
    job_shard: JobShard = JobShard()
    batch_size: int | None = None
    feature_lookup: FeatureLookup | None = None  # for `bank import`
    may_raise_precision: bool = False
    verify_checksums: bool = True  # a repeated command reads all of a finished bank, to find corrupt parts

    def with_precision(self, precision: str) -> "ExtractionOptions":
        return replace(self, device_context=replace(self.device_context, precision=precision))

    @contextmanager
    def enter_extraction_context(self) -> Iterator[None]:
        """Enable deterministic algorithms, and convert an out-of-memory error to a UserError."""
        with (
            self.device_context.use_deterministic_algorithms(),
            handle_out_of_memory("Free it, or give `bank build` or `bank add` a smaller --batch-size."),
        ):
            yield


class Extractor:
    """Yields the steps that write parts of `pending_revision` to `output_directory`, which is temporary in a repair."""

    def __init__(
        self,
        output_directory: Path,
        pending_revision: Bank,
        teacher: Teacher | None,
        options: ExtractionOptions,
        salvaged_banks: Sequence[Bank] = (),
    ) -> None:
        device_context = options.device_context
        manifest = pending_revision.manifest
        self.output_directory = output_directory
        self.pending_revision = pending_revision
        self.manifest = manifest
        self._device_context = device_context
        self._encoder: TeacherEncoder | None = None
        if teacher:
            self._encoder = TeacherEncoder(
                teacher, manifest.teacher, device_context, manifest.layers, manifest.grid, options.batch_size
            )
            if self._encoder.vision and _repays_compilation(pending_revision, options):
                self._encoder.compile_image_tower()
        self._batch_size = self._encoder.batch_size if self._encoder else BATCH_SIZE_WITHOUT_TEACHER
        self.pool = PreprocessingPool(
            pending_revision, teacher, device_context, self._batch_size, options.feature_lookup, salvaged_banks
        )
        self._class_features_by_templates: dict[tuple[str, ...], dict[str, np.ndarray | None]] = {}

    def extract_samples(
        self, name: str, source_id: int, chunks: Iterable[PreparedChunk], progress: Progress
    ) -> WorkStream:
        """Write the part `name` with the images, captions and features of `chunks` of the source `source_id`."""
        entry = self.manifest.sources[source_id]
        view_indices = self.pool.preprocessors[source_id].view_indices
        embed_dim = self.manifest.teacher.embed_dim
        writer = self.pool.open_writer(
            partial(SamplePartWriter, self.output_directory, name, entry, source_id, embed_dim, view_indices)
        )
        captions: list[TokenizedCaptions] = []

        def iterate_chunks() -> Iterator[PreparedChunk]:
            for chunk in chunks:
                if chunk.captions:
                    captions.append(chunk.captions)
                yield chunk

        yield from self._iterate_view_steps(writer, iterate_chunks(), view_indices, progress)
        if captions:
            texts, tokens = merge_captions(captions)
            store = partial(writer.call, SamplePartWriter.add_caption_features, texts)
            yield self.create_text_step(texts, progress.track_subtask("captions"), store, tokens)
        yield partial(writer.call, SamplePartWriter.finalize_part)

    def extract_added_views(self, name: str, part: Part, view_indices: range, progress: Progress) -> WorkStream:
        """Write the part `name` with `view_indices` of the images that the existing `part` stores."""
        bank = self.pending_revision
        records_path = bank.require_valid_files(f"records/{part.name}.")[0]
        keys = pq.read_table(records_path, columns=["key"])["key"].to_pylist()
        writer = self.pool.open_writer(
            partial(ViewPartWriter, self.output_directory, name, bank.teacher.embed_dim, view_indices, part.name)
        )
        chunks = self.pool.decode_stored_images(zip(keys, bank.get_part_rows(part).tolist(), strict=True), view_indices)
        yield from self._iterate_view_steps(writer, chunks, view_indices, progress)
        yield partial(writer.call, ViewPartWriter.finalize_part)

    def compute_perceptual_hashes(self, name: str, part: Part, progress: Progress) -> WorkStream:
        """Write the part `name` with the perceptual hashes that the existing `part`, of format 1, lacks."""
        previous = self.pending_revision.previous_revision
        assert previous is not None
        arrays = ArrayWriter(self.output_directory, part.name, is_new_group=False)
        for rows in split_into_chunks(previous.get_part_rows(part), PERCEPTUAL_HASH_CHUNK_SIZE):
            yield PipelineStep(partial(load_perceptual_hashes, previous, rows), partial(arrays.append, "signature"))
            progress.advance(len(rows))
        yield lambda: self._create_part(name, arrays.close())

    def extract_prompts(self, name: str, source_id: int, progress: Progress) -> WorkStream:
        """Write the part `name` with the normalized mean prompt embedding of each class of the source `source_id`."""
        entry = self.manifest.sources[source_id]
        template_count = len(entry.templates)
        arrays = ArrayWriter(self.output_directory, name)
        class_features = self._get_class_features(entry.templates)
        on_progress = progress.track_subtask("prompts")

        def store_means(class_names: list[str], features: np.ndarray) -> None:
            means = features.astype(np.float32).reshape(len(class_names), template_count, -1).mean(1)
            class_features.update(zip(class_names, means / np.linalg.norm(means, axis=1, keepdims=True), strict=True))

        def finalize_part() -> Part:
            arrays.append("pooled", np.array([class_features[class_name] for class_name in entry.classes], np.float16))
            return self._create_part(name, arrays.close())

        new_classes = [class_name for class_name in entry.classes if class_name not in class_features]
        if new_classes:
            log_info(f"{entry.name}: embedding {template_count:,} prompts for each of {len(new_classes):,} classes.")
            class_features.update(dict.fromkeys(new_classes))
        for class_names in iterate_batches(new_classes, max(1, TEXT_CHUNK_SIZE // template_count)):
            prompts = [text for class_name in class_names for text in format_class_prompts(class_name, entry.templates)]
            yield self.create_text_step(prompts, on_progress, partial(store_means, class_names))
        yield finalize_part

    def create_text_step(
        self,
        texts: list[str],
        on_progress: Callable[[int], None],
        store: Callable[[np.ndarray], None],
        tokens: Tensor | None = None,
    ) -> PipelineStep:
        """Return the step that passes the features of `texts` to `store`. Without `tokens`, it tokenizes them now."""
        assert self._encoder is not None
        if not texts:
            return PipelineStep(partial(np.zeros, (0, self.manifest.teacher.embed_dim), np.float16), store)
        if tokens is None:
            tokens = self.pool.tokenize_texts(texts)
        submit = partial(self._encoder.submit_tokens, tokens, on_progress)
        return PipelineStep(submit, lambda features: store(features.to_array()))

    def _create_part(self, name: str, paths: list[Path]) -> Part:
        return Part(name=name, files=sync_and_checksum(self.output_directory, paths))

    def _get_class_features(self, templates: tuple[str, ...]) -> dict[str, np.ndarray | None]:
        """Return the cache of features for `templates`, by class name. None marks one that a pending step will store.

        The splits of a data set share their classes, whose prompts can cost as much as the images.
        """
        if templates not in self._class_features_by_templates:
            class_features = self._class_features_by_templates.setdefault(templates, {})
            previous = self.pending_revision.previous_revision
            for source_id in previous.source_ids if previous else ():
                entry = self.manifest.sources[source_id]
                if entry.classes and entry.templates == templates:
                    features = self.pending_revision.read_prompt_features(source_id, np.arange(len(entry.classes)))
                    class_features.update(zip(entry.classes, features, strict=True))
        return self._class_features_by_templates[templates]

    def _iterate_view_steps(
        self, writer: WriterHandle, chunks: Iterable[PreparedChunk], view_indices: range, progress: Progress
    ) -> Iterator[PipelineStep]:
        """Yield a step for each view of each batch of images, which is uploaded once for all of them."""
        for batch in _batch_chunks(chunks, self._batch_size):
            renderer = ViewRenderer(
                [chunk.images for chunk in batch], self.manifest.teacher.preprocess, self._device_context
            )
            records = [chunk.pickled_records for chunk in batch]
            for view, view_index in enumerate(view_indices):
                submit = partial(self._submit_view, renderer, view, view_index < self.pending_revision.layer_view_count)
                store = partial(_store_view, writer, records if view == 0 else None, renderer.get_image_indices(view))
                yield PipelineStep(submit, partial(store, view))
            progress.advance(sum(chunk.record_count for chunk in batch))

    def _submit_view(self, renderer: ViewRenderer, view: int, has_layers: bool) -> dict[str, PendingFeatures]:
        if not len(renderer.get_image_indices(view)):
            return {}
        assert self._encoder is not None
        return self._encoder.submit_crops(*renderer.render_view(view), has_layers)


def _store_view(
    writer: WriterHandle,
    new_records: list[np.ndarray] | None,
    image_indices: np.ndarray,
    view: int,
    features: dict[str, PendingFeatures],
) -> None:
    if new_records is not None:
        writer.call(ViewPartWriter.start_batch, new_records)
    arrays = {kind: values.to_array() for kind, values in features.items()}
    writer.call(ViewPartWriter.add_view_features, view, image_indices, arrays)


def _batch_chunks(chunks: Iterable[PreparedChunk], batch_size: int) -> Iterator[list[PreparedChunk]]:
    """Group `chunks` into batches of at most `batch_size` images, and of fewer if they are large."""
    max_byte_count = batch_size * MAX_MEAN_IMAGE_BYTES
    batch: list[PreparedChunk] = []
    image_count = 0
    byte_count = 0
    for chunk in chunks:
        batch.append(chunk)
        image_count += len(chunk.images.entries)
        byte_count += chunk.images.byte_count + chunk.pickled_records.nbytes
        if image_count + chunk.record_count > batch_size or byte_count >= max_byte_count:  # the next one may not fit
            yield batch
            batch = []
            image_count = 0
            byte_count = 0
    if batch:
        yield batch


def _repays_compilation(bank: Bank, options: ExtractionOptions) -> bool:
    """Whether compiled blocks would shorten one job of the revision `bank`. Resuming does not change the answer."""
    device_context = options.device_context
    if not device_context.is_cuda or device_context.precision == "fp32":
        return False
    entries = [bank.manifest.sources[source_id] for source_id in bank.added_source_ids]
    # A new version of a source may have only a few new images.
    image_count = sum(entry.count for entry in entries if entry.split == TRAIN and entry.replaces is None)
    pass_count = image_count * bank.revision.views
    previous = bank.previous_revision
    if previous:
        pass_count += sum(part.rows for part in previous.training_parts) * (
            bank.revision.views - previous.revision.views
        )
    return pass_count / options.job_shard.shard_count >= MIN_COMPILED_VIEW_COUNT and has_compiler("cuda")
