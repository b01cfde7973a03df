"""Preparing one record for a bank: decoding, hashing and downscaling its image, and finding features to reuse."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from loopclip.bank.images import (
    DOWNSCALE_TARGET_RATIO,
    DOWNSCALE_THRESHOLD_RATIO,
    MIN_INPUT_SIDE,
    MIN_RESIZED_SIDE,
    MISSING_FILE,
    UnreadableImageError,
    compute_content_hash,
    decode_image,
    downscale_and_encode,
    is_transient_reason,
    read_image_bytes,
    read_upright_size,
)
from loopclip.bank.packed_images import ImagePacker
from loopclip.bank.perceptual_hash import compute_perceptual_hash
from loopclip.bank.sources import Record
from loopclip.bank.store.manifest import HOLDOUT, TRAIN, SourceEntry
from loopclip.bank.store.reader import Bank
from loopclip.bank.transforms import sample_augmentation
from loopclip.bank.write.holdout import compute_holdout_rank, compute_holdout_rank_bound
from loopclip.bank.write.source_diff import CommittedImages, StoredImages, StoredSource

NO_IMPORTED_FEATURE = "no imported feature has this image's id"

FeatureLookup = Callable[[Record], np.ndarray | None]


class ImageViews(NamedTuple):
    """The views of one image. The features of the first ones may be known, because they are imported or copied."""

    key: str
    params: np.ndarray  # float32 [views, 8]
    known_features: Sequence[Mapping[str, np.ndarray]] = ()  # for each of those views, by kind


class PreparedSample(NamedTuple):
    """A record that gets a new row."""

    encoded_image: bytes
    content_hash: int
    holdout_rank: int
    split: str
    size: tuple[int, int]  # of the upright original
    perceptual_hash: np.ndarray
    views: ImageViews
    known_captions: dict[str, np.ndarray]  # the features of texts that were embedded before
    is_reused: bool  # its features are copies of a committed row's


class UnchangedSample(NamedTuple):
    """A record that keeps its `row` from the source's previous version."""

    row: int


PreprocessingResult = PreparedSample | UnchangedSample | UnreadableImageError
PreparedRecord = tuple[Record, PreprocessingResult]


def sample_view_params(bank: Bank, image: Image.Image, content_hash: int, view_indices: range) -> np.ndarray:
    """Return the float32 parameters [views, 8] of `view_indices` of `image`."""
    preprocess = bank.teacher.preprocess
    config = bank.manifest.view_recipe
    view_params = [sample_augmentation(image, content_hash, index, preprocess, config) for index in view_indices]
    return np.array(view_params, np.float32)


class SamplePreprocessor:
    """Prepares the records of the source `entry` of `pending_revision`. It runs on worker threads or processes."""

    def __init__(
        self,
        pending_revision: Bank,
        entry: SourceEntry,
        committed_images: CommittedImages | None,
        feature_lookup: FeatureLookup | None,
        salvaged_images: Sequence[StoredImages] = (),
    ) -> None:
        self.view_indices = range(pending_revision.revision.views if entry.split == TRAIN else 1)
        self.replaced_source: StoredSource | None = None
        if committed_images and entry.replaces is not None:
            self.replaced_source = StoredSource(committed_images.bank, entry.replaces)
        self._bank = pending_revision
        self._entry = entry
        self._committed_images = committed_images
        self._feature_lookup = feature_lookup
        self._salvaged_images = salvaged_images
        self._holdout_rank_bound = compute_holdout_rank_bound(pending_revision)
        self._is_format_2 = pending_revision.revision.format_version == 2  # only in a repair

    def __call__(
        self, record: Record, download_error: UnreadableImageError | None = None, packer: ImagePacker | None = None
    ) -> PreprocessingResult:
        """Prepare `record`. If it gets a new row, its decoded image is added to `packer`."""
        same_key_row = None
        same_metadata_row = None
        if self.replaced_source:
            same_key_row = self.replaced_source.find_row(record.key)
            if same_key_row is not None and self.replaced_source.has_same_metadata(same_key_row, record, self._entry):
                same_metadata_row = same_key_row
        try:
            if download_error:
                raise download_error
            return self._prepare_sample(record, same_key_row, same_metadata_row, packer)
        except UnreadableImageError as error:
            # The source still has a file that cannot be accessed now, so its stored row stays.
            is_inaccessible = is_transient_reason(str(error)) and str(error) != MISSING_FILE
            if same_metadata_row is not None and is_inaccessible and not self._is_format_2:
                return UnchangedSample(same_metadata_row)
            return error

    def _prepare_sample(
        self, record: Record, same_key_row: int | None, same_metadata_row: int | None, packer: ImagePacker | None
    ) -> PreparedSample | UnchangedSample:
        bank = self._bank
        view_indices = self.view_indices
        imported_feature = self._feature_lookup(record) if self._feature_lookup else None
        if self._feature_lookup and imported_feature is None:
            raise UnreadableImageError(NO_IMPORTED_FEATURE)
        original_bytes = read_image_bytes(record.image)
        if same_metadata_row is not None and _read_encoded_image(bank, same_metadata_row) == original_bytes:
            return UnchangedSample(same_metadata_row)
        image, is_reduced = bank.decode_for_hash(original_bytes)
        content_hash = compute_content_hash(image)
        if same_metadata_row is not None and bank.read_content_hashes(np.array([same_metadata_row]))[0] == content_hash:
            return UnchangedSample(same_metadata_row)

        original_size = read_upright_size(original_bytes) if is_reduced else image.size
        holdout_rank = compute_holdout_rank(content_hash, self._get_group(record))
        split = self._select_split(content_hash, same_key_row)
        input_size = bank.teacher.preprocess.size
        if not self._is_format_2:
            input_size = max(input_size, MIN_INPUT_SIDE)
        target_size = DOWNSCALE_TARGET_RATIO * input_size
        may_downscale = split == TRAIN and holdout_rank >= self._holdout_rank_bound and imported_feature is None
        uses_reduced_image = is_reduced and may_downscale and min(image.size) >= target_size
        if is_reduced and not uses_reduced_image:
            image = bank.decode_image(original_bytes)
        same_content_row = self._find_same_content_row(content_hash, image.size)
        stored_bytes = original_bytes
        if same_content_row is not None:
            stored_bytes = _read_encoded_image(bank, same_content_row)
        elif uses_reduced_image and min(image.size) < MIN_RESIZED_SIDE:
            stored_bytes = downscale_and_encode(image, min(image.size))
        elif uses_reduced_image or (may_downscale and min(image.size) > DOWNSCALE_THRESHOLD_RATIO * input_size):
            stored_bytes = downscale_and_encode(image, target_size)
        if stored_bytes != original_bytes or uses_reduced_image:
            image = bank.decode_image(stored_bytes)

        known_features: list[dict[str, np.ndarray]] = []
        known_captions: dict[str, np.ndarray] = {}
        if self._committed_images and same_content_row is not None:
            known_features = self._committed_images.read_features(same_content_row, view_indices, bank.layer_view_count)
            known_captions = self._committed_images.read_captions(same_content_row)
        if self._committed_images and same_key_row is not None:
            known_captions |= self._committed_images.read_captions(same_key_row)
        is_reused = bool(known_features) or (same_content_row is not None and imported_feature is not None)
        for salvaged_images in self._salvaged_images:
            salvaged_row = salvaged_images.find_row(content_hash, stored_bytes)
            if salvaged_row is not None:
                salvaged_features = salvaged_images.read_features(salvaged_row, view_indices, bank.layer_view_count)
                known_features += salvaged_features[len(known_features) :]
                known_captions = salvaged_images.read_captions(salvaged_row) | known_captions
        if imported_feature is not None:
            known_features[:1] = [{"pooled": imported_feature}]

        perceptual_hash = compute_perceptual_hash(image if bank.manifest.srgb else decode_image(stored_bytes))
        params = sample_view_params(bank, image, content_hash, view_indices)
        if packer:
            packer.add_image(image, params, len(known_features))
        return PreparedSample(
            encoded_image=stored_bytes,
            content_hash=content_hash,
            holdout_rank=holdout_rank,
            split=split,
            size=image.size if self._is_format_2 else original_size,
            perceptual_hash=perceptual_hash,
            views=ImageViews(f"{self._entry.name}/{record.key}", params, known_features),
            known_captions=known_captions,
            is_reused=is_reused,
        )

    def _get_group(self, record: Record) -> object:
        """Return the value of the --group-by column in `record`, or None."""
        group_by = self._bank.manifest.group_by
        if not group_by:
            return None
        return next((value for name, value in record.columns.items() if name.casefold() == group_by.casefold()), None)

    def _select_split(self, content_hash: int, same_key_row: int | None) -> str:
        """Return the split before the hold-out is drawn. A held-out image stays so if its file is renamed or edited."""
        images = self._committed_images
        if images is None or self._entry.split != TRAIN:
            return self._entry.split
        # Keys such as row numbers shift to other images, so an image that the bank has keeps its own split.
        if not self._is_format_2 and len(images.content_index.find_indices(content_hash)):
            same_key_row = None
        is_held_out = same_key_row in images.holdout_rows or content_hash in images.holdout_content_hashes
        return HOLDOUT if is_held_out else TRAIN

    def _find_same_content_row(self, content_hash: int, size: tuple[int, int]) -> int | None:
        """Return the latest committed row with `content_hash`. For an evaluation set, it must have the full `size`."""
        if self._committed_images is None:
            return None
        for row in self._committed_images.content_index.find_indices(content_hash)[::-1].tolist():
            if self._entry.split == TRAIN or decode_image(_read_encoded_image(self._bank, row)).size == size:
                return row
        return None


def _read_encoded_image(bank: Bank, row: int) -> bytes:
    return bank.read_encoded_images(np.array([row]))[0]
