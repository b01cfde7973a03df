"""Training batches, each a function of the seed and the step alone, and the loader that prefetches them."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from loopclip.bank.resampling import get_resampling_dtype
from loopclip.bank.store.crop_loader import (
    CropBatch,
    CropCache,
    ViewBatch,
    can_crop_from_canvases,
    get_canvas_size,
    load_crops,
    load_decoded_images,
)
from loopclip.bank.store.reader import Bank, BankTexts, SampleMetadata, hash_texts
from loopclip.distill.config.run_config import RunConfig
from loopclip.distill.train.batches import Batch, CaptionBatch, TextBatch, has_static_batches
from loopclip.distill.train.device_table import DeviceTable
from loopclip.distill.train.text_data import TextData
from loopclip.models.config import VisionConfig
from loopclip.models.towers import Tokenizer
from loopclip.runtime.device import DeviceContext, copy_to_device, get_host_memory_bytes, select_thread_device
from loopclip.runtime.parallel import get_default_worker_count, map_with_prefetch, prefetch_in_thread
from loopclip.runtime.seeding import derive_seed, permute_indices
from loopclip.runtime.worker_pool import ForkWorkerPool, should_fork_workers

CROP_CACHE_MEMORY_FRACTION = 1 / 8  # of host memory
# Of the device's total memory. The two ways of cropping round differently, so free memory must not choose between them.
DEVICE_CROP_MEMORY_FRACTION = 1 / 5
WORKING_CANVASES_PER_CROP = 6  # the resampler's temporary memory, which micro-batches do not divide
DEVICE_TABLE_MEMORY_FRACTION = 1 / 4  # of the device's free memory
MAX_ROW_COUNT = 2**40


def sample_keep_indices(batch_size: int, config: VisionConfig, keep_count: int, seed: int) -> Tensor | None:
    """Sample token indices for patch dropout: all prefix tokens and `keep_count` random patches.

    Returns [batch_size, prefix + keep_count], or None if `keep_count` covers every patch.
    """
    if config.prefix + keep_count == config.tokens:
        return None
    sort_keys = np.random.default_rng(seed).random((batch_size, config.tokens))
    sort_keys[:, : config.prefix] = -1
    return torch.from_numpy(np.sort(sort_keys.argsort(1)[:, : config.prefix + keep_count], 1))


@dataclass
class BatchDataset:
    """Maps a step of `run_config` to its batch, sampled from `bank`'s `rows` and from the unpaired `texts`."""

    run_config: RunConfig
    bank: Bank
    rows: np.ndarray
    tokenizer: Tokenizer | None
    device_context: DeviceContext
    texts: BankTexts | None = None

    def __post_init__(self) -> None:
        if not self.run_config.shape.text:  # as in an image stage of a run with `separate_towers`
            self.texts = None
        self.seed = self.run_config.seed
        self.required_inputs = self.run_config.required_inputs
        self.vision_config = self.run_config.shape.vision
        # A loss on layers can use only the views whose layers are stored.
        self.view_count = self.bank.layer_view_count if "layers" in self.required_inputs else self.bank.revision.views
        self.is_static = has_static_batches(self.run_config, self.device_context)
        self.text_data = TextData(self.run_config, self.bank, self.rows, self.texts, self.tokenizer, self.is_static)
        self.image_table = self._create_image_table()
        self.crop_cache = None if self.image_table else self._create_crop_cache()
        kinds = ["pooled", *sorted(self.required_inputs & {"layers", "consensus"})]
        if self.image_table:
            kinds.append("params")
        self.feature_tables = {
            kind: DeviceTable(self, partial(BatchDataset._read_view_features, kind=kind), BatchDataset._list_view_keys)
            for kind in kinds
        }

    def _create_image_table(self) -> DeviceTable | None:
        """Return the decoded images if views are cropped on the device, or None if they are cropped on the host."""
        if self.device_context.device.type == "cpu" or self.run_config.shape.frozen_vision:
            return None
        canvas_size = get_canvas_size(self.vision_config.preprocess.size)
        local_batch_size = self.run_config.batch_size / self.device_context.distributed.world_size
        byte_count = (len(self.rows) + WORKING_CANVASES_PER_CROP * local_batch_size) * 3 * canvas_size**2
        if byte_count > DEVICE_CROP_MEMORY_FRACTION * self.device_context.get_memory_bytes():
            return None
        if not can_crop_from_canvases(self.bank, self.rows):
            return None
        return DeviceTable(
            self,
            lambda dataset, rows: load_decoded_images(dataset.bank, rows, canvas_size),
            lambda dataset: dataset.rows,
        )

    def _list_view_keys(self) -> np.ndarray:
        return self._get_view_keys(self.rows, np.arange(self.view_count)[:, None]).ravel()

    def _get_view_keys(self, rows: np.ndarray, view_indices: np.ndarray) -> np.ndarray:
        """Return one integer for each view. They sort by view index first, as the bank's arrays do."""
        return view_indices * MAX_ROW_COUNT + rows

    def _read_view_features(self, keys: np.ndarray, kind: str) -> Tensor:
        view_indices, rows = np.divmod(keys, MAX_ROW_COUNT)
        return torch.from_numpy(self.bank.read_features(kind, rows, view_indices))

    def upload_tables(self, step_count: int, thread_count: int) -> bool:
        """Keep the run's data on the device if it fits and `step_count` steps read it all. Returns whether it is there.

        Batches have the same values either way.
        """
        is_text_only = self.run_config.shape.frozen_vision
        if not (self.text_data.is_tokenized if is_text_only else self.image_table):
            return False
        if step_count * self.run_config.batch_size < (self.run_config.train_texts if is_text_only else len(self.rows)):
            return False
        tables = self._list_tables()
        byte_count = sum(table.count_bytes() for table in tables)
        if byte_count > DEVICE_TABLE_MEMORY_FRACTION * self.device_context.get_free_memory_bytes():
            return False
        for table in tables:
            table.upload_rows(self.device_context.device, thread_count)
        return True

    def release_tables(self) -> None:
        """Undo `upload_tables`."""
        for table in self._list_tables():
            table.release_rows()

    def _list_tables(self) -> list[DeviceTable]:
        view_tables = [self.image_table, *self.feature_tables.values()] if self.image_table else []
        return self.text_data.list_tables() + view_tables

    def _create_crop_cache(self) -> CropCache | None:
        """Return a cache of decoded crops if the run reads each more than once and all fit in memory."""
        image_size = self.vision_config.preprocess.size
        crop_count = len(self.rows) * self.view_count
        if self.run_config.shape.frozen_vision or crop_count >= self.run_config.sample_count:
            return None
        if crop_count * 3 * image_size**2 > CROP_CACHE_MEMORY_FRACTION * get_host_memory_bytes():
            return None
        return CropCache(self.rows, self.view_count, image_size)

    def get_batch(self, step: int) -> Batch | TextBatch:
        """Return the batch of `step` on the CPU. It has only texts if the image tower is frozen."""
        if self.run_config.shape.frozen_vision:
            return self._get_text_batch(step)
        epoch, indices = self._sample_indices(step, len(self.rows), "order")
        rows = self.rows[indices]
        metadata = self.bank.read_metadata(rows)
        # An image cycles through all its views before it repeats one.
        view_indices = (metadata.content_hash % 2**31 + derive_seed(self.seed, "views") + epoch) % self.view_count
        same_image = metadata.content_hash[:, None] == metadata.content_hash
        local_slice = self.device_context.distributed.get_local_slice(len(rows))

        is_dropout_step = step < self.run_config.settings.light_steps
        keep_count = self.run_config.keep_patch_count if is_dropout_step else self.vision_config.patches_per_side**2
        dropout_seed = derive_seed(self.seed, "patches", step)
        keep_indices = sample_keep_indices(len(rows), self.vision_config, keep_count, dropout_seed)
        view_keys = self._get_view_keys(rows, view_indices)
        tables = self.feature_tables
        return Batch(
            crop_batch=self._get_crop_batch(rows[local_slice], view_indices[local_slice]),
            keep_indices=None if keep_indices is None else keep_indices[local_slice],
            pooled=tables["pooled"].look_up_rows(view_keys),
            same_image=torch.from_numpy(same_image),
            layers=tables["layers"].look_up_rows(view_keys[local_slice]) if "layers" in tables else None,
            consensus=tables["consensus"].look_up_rows(view_keys) if "consensus" in tables else None,
            captions=self._get_caption_batch(metadata, same_image, step) if self.text_data.has_captions else None,
            texts=self._get_text_batch(step) if self.texts else None,
        )

    def _get_crop_batch(self, rows: np.ndarray, view_indices: np.ndarray) -> CropBatch | ViewBatch:
        if self.image_table:
            view_params = self.feature_tables["params"].look_up_rows(self._get_view_keys(rows, view_indices))
            interpolation = self.bank.teacher.preprocess.interpolation
            dtype = get_resampling_dtype(self.device_context)
            return ViewBatch(self.image_table.look_up_rows(rows), view_params, interpolation, dtype)
        crop_batch = load_crops(self.bank, rows, view_indices, self.vision_config.preprocess.size, self.crop_cache)
        if crop_batch.color_factors is None and self.view_count > 1:
            # A CUDA graph needs the same tensors in every batch.
            return crop_batch._replace(color_factors=torch.ones(len(rows), 3))
        return crop_batch

    def _sample_indices(self, step: int, item_count: int, seed_name: str) -> tuple[int, np.ndarray]:
        """Return the epoch of `step`, and its batch's indices among `item_count` items, shuffled by `seed_name`."""
        # Each epoch drops its last partial batch, whose items differ from epoch to epoch.
        batch_size = min(self.run_config.batch_size, item_count)
        epoch, batch_index = divmod(step, item_count // batch_size)
        indices = np.arange(batch_index * batch_size, (batch_index + 1) * batch_size)
        return epoch, permute_indices(indices, item_count, derive_seed(self.seed, seed_name, epoch))

    def _get_text_batch(self, step: int) -> TextBatch:
        assert self.texts
        if self.run_config.shape.frozen_vision:  # the steps of earlier image stages read no text
            step -= self.run_config.first_step
        _, indices = self._sample_indices(step, len(self.texts), "texts")
        text_indices = self.texts.text_indices[indices]
        return TextBatch(self.text_data.look_up_tokens(text_indices), self.text_data.look_up_features(text_indices))

    def _get_caption_batch(self, metadata: SampleMetadata, same_image: np.ndarray, step: int) -> CaptionBatch | None:
        """Sample one caption for each image in `metadata` that has any. Returns None if none has, unless static."""
        has_caption = metadata.caption_count > 0
        batch_indices = np.flatnonzero(has_caption)
        # An image with no caption gets padding, which matches only itself.
        caption_indices = np.full(len(has_caption), self.text_data.padding_caption_index)
        match_mask = np.eye(len(has_caption), dtype=bool)
        same_text = match_mask.copy()
        captioned_pairs = np.ix_(batch_indices, batch_indices) if not has_caption.all() else slice(None)
        if len(batch_indices):
            candidates, _ = metadata.list_captions()
            caption_hashes = hash_texts(self.bank.read_caption_texts(candidates))
            caption_counts = metadata.caption_count[batch_indices]
            first_indices = caption_counts.cumsum() - caption_counts
            generator = np.random.default_rng(derive_seed(self.seed, "captions", step))
            sampled_indices = first_indices + generator.integers(caption_counts)
            is_identical = caption_hashes[:, None] == caption_hashes[sampled_indices]  # [candidates, C]
            caption_indices[batch_indices] = candidates[sampled_indices]
            has_identical = np.logical_or.reduceat(is_identical, first_indices)
            match_mask[captioned_pairs] = has_identical | same_image[captioned_pairs]
            same_text[captioned_pairs] = is_identical[sampled_indices]
        if not self.is_static:
            if len(batch_indices) == 0:
                return None
            caption_indices = caption_indices[batch_indices]
            match_mask = match_mask[captioned_pairs]
            same_text = same_text[captioned_pairs]
        return CaptionBatch(
            batch_indices=None if self.is_static else torch.from_numpy(batch_indices),
            match_mask=torch.from_numpy(match_mask),
            same_text=torch.from_numpy(same_text),
            pooled=self.text_data.look_up_features(caption_indices),
            tokens=self.text_data.look_up_tokens(caption_indices),
            is_padding=torch.from_numpy(~has_caption) if self.is_static else None,
        )


def iterate_device_batches(
    dataset: BatchDataset, steps: range, worker_count: int | None
) -> Iterator[Batch | TextBatch]:
    """Yield `dataset`'s batches for `steps` on its device, while `worker_count` workers decode later ones."""
    device = dataset.device_context.device
    if worker_count is None:
        worker_count = get_default_worker_count(device.type)
    if dataset.upload_tables(len(steps), worker_count):
        worker_count = 0  # a batch is only indices and masks, which take less time than a step
    with ExitStack() as stack:
        stack.callback(dataset.release_tables)
        batches: Iterator[Batch | TextBatch]
        if worker_count and should_fork_workers(dataset.device_context):
            pool = stack.enter_context(closing(ForkWorkerPool(dataset, worker_count)))
            batches = pool.map(BatchDataset.get_batch, steps)
        else:
            batches = map_with_prefetch(dataset.get_batch, steps, worker_count, worker_count)
        if dataset.device_context.is_cuda:
            batches = _pin_batches(batches, device)
        if worker_count and device.type != "cpu":
            batches = stack.enter_context(closing(prefetch_in_thread(batches, prefetch_count=1)))
        for batch in batches:
            yield tree_map_only(Tensor, partial(copy_to_device, device=device), batch)


def _pin_batches(batches: Iterator[Batch | TextBatch], device: torch.device) -> Iterator[Batch | TextBatch]:
    """Yield `batches` in pinned memory, from which `device` copies asynchronously."""
    select_thread_device(device)
    for batch in batches:
        yield tree_map_only(Tensor, Tensor.pin_memory, batch)
