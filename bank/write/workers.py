"""The workers that decode chunks of records and write parts: forked processes if there is a GPU, otherwise threads.

Records pass through the main process in pickled chunks, so that it runs almost no Python for each image.
"""

import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loopclip.bank.packed_images import MAX_PACKED_BYTES, ImagePacker, PackedImages
from loopclip.bank.sources import Record
from loopclip.bank.sources.prefetch import Download, download_images
from loopclip.bank.store.manifest import TRAIN
from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.base import Teacher
from loopclip.bank.write.preprocessing import (
    FeatureLookup,
    ImageViews,
    PreparedRecord,
    PreparedSample,
    SamplePreprocessor,
    sample_view_params,
)
from loopclip.bank.write.source_diff import CommittedImages, StoredImages
from loopclip.runtime.device import DeviceContext
from loopclip.runtime.parallel import (
    MAX_DEFAULT_WORKERS,
    Item,
    Result,
    count_local_cores,
    get_default_worker_count,
    iterate_batches,
    map_with_prefetch,
)
from loopclip.runtime.worker_pool import ForkWorkerPool, set_current_input, should_fork_workers

MAX_CHUNK_SIZE = 16  # records
TEXTS_PER_MESSAGE = 32
SHARED_BYTES = MAX_PACKED_BYTES + 16 * 2**20
WRITER_PROCESS_COUNT = 4  # one stores features, while the others finalize earlier parts


class TokenizedCaptions(NamedTuple):
    texts: list[str]  # distinct
    tokens: np.ndarray  # [texts, T]
    known_texts: set[str]  # their features are copied


class PreparedChunk(NamedTuple):
    """What a worker makes of `record_count` consecutive records."""

    record_count: int
    pickled_records: np.ndarray  # uint8, for the part's writer
    images: PackedImages  # of the records that get features
    captions: TokenizedCaptions | None = None
    ends_part: bool = False


def get_chunk_size(batch_size: int) -> int:
    """Return the number of records in a worker's chunk, so that whole chunks nearly fill `batch_size`."""
    return batch_size // -(-batch_size // MAX_CHUNK_SIZE)


def merge_captions(chunks: Sequence[TokenizedCaptions]) -> tuple[list[str], Tensor]:
    """Return the distinct texts of `chunks` that have no known features, and their tokens."""
    index_by_text = {text: index for index, text in enumerate(chain.from_iterable(chunk.texts for chunk in chunks))}
    for chunk in chunks:
        for text in chunk.known_texts:
            index_by_text.pop(text, None)
    tokens = np.concatenate([chunk.tokens for chunk in chunks])
    return list(index_by_text), torch.from_numpy(tokens[list(index_by_text.values())])


class WriterHandle:
    """Calls the methods of a part's writer, which `create_writer` creates in the process that `run` calls."""

    def __init__(self, create_writer: Callable[[], object], run: Callable[[Any, Any], Any]) -> None:
        self._create_writer: Callable[[], object] | None = create_writer
        self._run = run

    def call(self, method: Callable[..., Result], *arguments: object) -> Result:
        """Call the writer's own version of `method`, which must copy any array in `arguments` that it keeps."""
        task = (self._create_writer, method.__name__, arguments)
        self._create_writer = None
        return self._run(_call_writer, task)


def _call_writer(state: dict[str, Any], task: tuple[Callable[[], object] | None, str, tuple[object, ...]]) -> Any:
    create_writer, method_name, arguments = task
    if create_writer:
        state["writer"] = create_writer()
    return getattr(state["writer"], method_name)(*arguments)


class PreprocessingPool:
    """Decodes, tokenizes and writes for `pending_revision`, in chunks that fill batches of `batch_size` images.

    Each returned iterator must be exhausted before the next call that decodes or tokenizes.
    """

    def __init__(
        self,
        pending_revision: Bank,
        teacher: Teacher | None,
        device_context: DeviceContext,
        batch_size: int,
        feature_lookup: FeatureLookup | None,
        salvaged_banks: Sequence[Bank] = (),
    ) -> None:
        self.pending_revision = pending_revision
        self.tokenizer = teacher.tokenizer if teacher and pending_revision.teacher.has_text else None
        self._tokenizer_lock = threading.Lock()  # a transformers tokenizer changes its own settings in a call
        self._device_context = device_context
        # It does not depend on the worker count, so neither do the batches and their rounding.
        self._chunk_size = get_chunk_size(batch_size)
        # On a CPU, the threads sleep while the teacher is the bottleneck, so they may use every core when it is not.
        self._thread_count = min(count_local_cores(), MAX_DEFAULT_WORKERS)
        self._decoders: ForkWorkerPool[PreprocessingPool] | None = None
        self._writers: ForkWorkerPool[dict[str, Any]] | None = None
        self._writer_indices = cycle(range(WRITER_PROCESS_COUNT))
        previous = pending_revision.previous_revision
        committed_images = CommittedImages(previous) if previous and pending_revision.added_source_ids else None
        salvaged_images = [StoredImages(bank) for bank in salvaged_banks]
        self.preprocessors: dict[int, SamplePreprocessor] = {}  # by source ID
        for source_id in pending_revision.added_source_ids:
            entry = pending_revision.manifest.sources[source_id]
            source_lookup = feature_lookup if entry.split == TRAIN or not teacher else None
            self.preprocessors[source_id] = SamplePreprocessor(
                pending_revision, entry, committed_images, source_lookup, salvaged_images
            )

    @property
    def finalizer_count(self) -> int:
        """The limit for `write_parts` that makes a writing process finish its part before it gets the next one."""
        return WRITER_PROCESS_COUNT - 1 if self._writers else 1

    @contextmanager
    def start_workers(self) -> Iterator[None]:
        """Enter before other threads start, because a forked process would inherit the locks that they hold."""
        with ExitStack() as stack:
            if should_fork_workers(self._device_context):
                worker_count = get_default_worker_count(self._device_context.device.type)
                self._decoders = ForkWorkerPool(self, worker_count, SHARED_BYTES)
                stack.callback(self._decoders.close)
                self._writers = ForkWorkerPool({}, WRITER_PROCESS_COUNT, SHARED_BYTES, is_writer=True)
                stack.callback(self._writers.close)
                # OpenMP's threads would spin on the cores that the workers need.
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)
            yield

    def open_writer(self, create_writer: Callable[[], object]) -> WriterHandle:
        """Return a handle on the writer of the next part. `create_writer` must be picklable."""
        if self._writers:
            return WriterHandle(create_writer, partial(self._writers.call, next(self._writer_indices)))
        state: dict[str, Any] = {}
        return WriterHandle(create_writer, lambda function, task: function(state, task))

    def prepare_parts(self, source_id: int, parts: Iterable[Iterable[Record]]) -> Iterator[Iterator[PreparedChunk]]:
        """Yield the chunks of each of `parts`, which hold records of the source `source_id`."""

        def iterate_messages() -> Iterator[tuple[list[Download], bool]]:
            """Yield each chunk's downloads, and whether it ends its part."""
            for records in parts:
                chunks = iterate_batches(download_images(records), self._chunk_size)
                downloads: list[Download] = next(chunks, [])  # a source that has shrunk leaves an empty part
                for next_downloads in chunks:
                    yield downloads, False
                    downloads = next_downloads
                yield downloads, True

        def iterate_part(chunk: PreparedChunk) -> Iterator[PreparedChunk]:
            yield self._copy_chunk(chunk)
            while not chunk.ends_part:
                chunk = next(results)
                yield self._copy_chunk(chunk)

        results = self._map_items(partial(PreprocessingPool._prepare_records, source_id=source_id), iterate_messages())
        return map(iterate_part, results)

    def decode_stored_images(self, samples: Iterable[tuple[str, int]], view_indices: range) -> Iterator[PreparedChunk]:
        """Prepare `view_indices` of the stored images of `samples`, which are pairs of key and row."""
        decode = partial(PreprocessingPool._decode_stored_images, view_indices=view_indices)
        return map(self._copy_chunk, self._map_items(decode, iterate_batches(samples, self._chunk_size)))

    def tokenize_texts(self, texts: list[str]) -> Tensor:
        """Tokenize `texts` on the workers: one core takes several times as long as the text tower takes on a GPU."""
        if self._decoders is None:
            return self._tokenize_texts(texts)
        results = self._decoders.map(PreprocessingPool._tokenize_texts, iterate_batches(texts, TEXTS_PER_MESSAGE))
        return torch.cat([tokens.clone() for tokens in results])

    def _map_items(
        self, function: Callable[["PreprocessingPool", Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        if self._decoders is None:
            return map_with_prefetch(partial(function, self), items, self._thread_count, self._thread_count)
        return self._decoders.map(function, items)

    def _copy_chunk(self, chunk: PreparedChunk) -> PreparedChunk:
        """Copy the arrays of `chunk` out of its worker's shared memory."""
        captions = chunk.captions and chunk.captions._replace(tokens=chunk.captions.tokens.copy())
        images = chunk.images.copy_for_upload(self._device_context)
        return chunk._replace(pickled_records=chunk.pickled_records.copy(), images=images, captions=captions)

    # The remaining methods run on the workers.

    def _prepare_records(self, message: tuple[list[Download], bool], source_id: int) -> PreparedChunk:
        downloads, ends_part = message
        preprocessor = self.preprocessors[source_id]
        packer = self._create_packer(preprocessor.view_indices)
        records: list[PreparedRecord] = []
        texts: dict[str, None] = {}
        known_texts: set[str] = set()
        for record, download_error in downloads:
            set_current_input(str(record.image) if isinstance(record.image, Path) else record.key)
            result = preprocessor(record, download_error, packer)
            records.append((replace(record, image=b""), result))
            if isinstance(result, PreparedSample):
                texts |= dict.fromkeys(record.captions)
                known_texts.update(result.known_captions)
        set_current_input("")
        captions = None
        if self.tokenizer and texts:
            captions = TokenizedCaptions(list(texts), self._tokenize_texts(list(texts)).numpy(), known_texts)
        return PreparedChunk(len(records), _pickle_records(records), packer.pack_images(), captions, ends_part)

    def _decode_stored_images(self, samples: list[tuple[str, int]], view_indices: range) -> PreparedChunk:
        bank = self.pending_revision
        packer = self._create_packer(view_indices)
        rows = np.array([row for _, row in samples])
        content_hashes = bank.read_content_hashes(rows).tolist()
        records = []
        for (key, _), data, content_hash in zip(samples, bank.read_encoded_images(rows), content_hashes, strict=True):
            image = bank.decode_image(data)
            view_params = sample_view_params(bank, image, content_hash, view_indices)
            packer.add_image(image, view_params)
            records.append(ImageViews(key, view_params))
        return PreparedChunk(len(records), _pickle_records(records), packer.pack_images())

    def _create_packer(self, view_indices: range) -> ImagePacker:
        return ImagePacker(self.pending_revision.teacher.preprocess, view_indices, self._device_context)

    def _tokenize_texts(self, texts: list[str]) -> Tensor:
        assert self.tokenizer is not None
        with self._tokenizer_lock:
            return self.tokenizer(texts)


def _pickle_records(records: Sequence[object]) -> np.ndarray:
    return np.frombuffer(pickle.dumps(records, protocol=5), np.uint8)
