"""Batched teacher inference, which produces the float16 features that a bank stores."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopclip.bank.teachers.base import Teacher
from loopclip.bank.transforms import get_color_factors, preprocess_crops
from loopclip.models.config import TeacherInfo
from loopclip.models.towers import (
    NO_INTERMEDIATES,
    IntermediateSpec,
    VisionTower,
    find_last_token_index,
    get_text_lengths,
    pool_tokens_to_grid,
)
from loopclip.models.transformer import forward_block
from loopclip.runtime.device import DeviceContext, copy_to_device, select_thread_device
from loopclip.runtime.errors import UserError

# A CPU is fastest while a batch's activations stay in its cache.
CPU_BATCH_SIZE = 8
ACCELERATOR_BATCH_SIZE = 256
# The padded tokens of a text batch, for each image of `batch_size`.
CPU_TOKENS_PER_IMAGE = 256
ACCELERATOR_TOKENS_PER_IMAGE = 64
MIN_COMPILED_FILL = 0.8  # a batch that is emptier than this runs faster eagerly than padded
FLOAT16_EXPONENT_BITS = 0x7C00  # all are set in infinities and NaNs


class PendingFeatures:
    """The float16 copy of `features` on the host, which a CUDA device may still be computing."""

    def __init__(self, features: Tensor) -> None:
        self._host_features = features.half().to("cpu", non_blocking=features.is_cuda)
        self._device = features.device
        self._event = None
        if features.is_cuda:
            self._event = torch.cuda.Event(blocking=True)  # sleeps instead of spinning on a core
            self._event.record(torch.cuda.current_stream(features.device))

    def to_array(self) -> np.ndarray:
        """Wait for the features on any thread, and return them."""
        if self._event is not None:
            select_thread_device(self._device)
            self._event.synchronize()
        rows = self._host_features.numpy()
        # np.isfinite is many times slower on float16.
        if (rows.view(np.uint16) & FLOAT16_EXPONENT_BITS).max(initial=0) == FLOAT16_EXPONENT_BITS:
            raise UserError(
                "The teacher gave features that are not finite in float16. Try --precision fp32 or --layers none."
            )
        return rows


class TeacherEncoder:
    """Runs `teacher` on `device_context`: converted towers natively, and others through their library under autocast.

    `layers` are the image blocks whose outputs are returned, pooled to `grid` patches per side. `batch_size` is in
    images.
    """

    def __init__(
        self,
        teacher: Teacher,
        info: TeacherInfo,
        device_context: DeviceContext,
        layers: Sequence[int] = (),
        grid: int = 0,
        batch_size: int | None = None,
    ) -> None:
        self.teacher = teacher
        self.info = info
        self.device_context = device_context
        self.intermediate_spec = IntermediateSpec(layers, grid)
        self._compiled_block: Any = None
        device = device_context.device
        self.batch_size = batch_size or (CPU_BATCH_SIZE if device.type == "cpu" else ACCELERATOR_BATCH_SIZE)
        vision, text = teacher.convert_towers()
        self.vision = vision and vision.set_device_and_dtype(device, device_context.dtype).freeze_for_inference()
        self.text = text and text.set_device_and_dtype(device, device_context.dtype).freeze_for_inference()
        teacher.move_to_device(device)

    def compile_image_tower(self) -> None:
        """Run nearly full batches through compiled blocks from now on. The first one takes many seconds."""
        options: dict[str, Any] = {"deterministic": True}
        self._compiled_block = torch.compile(forward_block, dynamic=False, options=options)

    def encode_images(self, crops: np.ndarray, view_params: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
        """Embed uint8 `crops` [B, S, S, 3] after the color jitter of `view_params` [B, 8].

        Returns L2-normalized embeddings [B, D], and intermediate features [B, layers, tokens, W] or None.
        """
        device = self.device_context.device
        color_factors = None if view_params is None else get_color_factors(view_params)
        features = self.submit_crops(
            torch.from_numpy(crops).to(device), None if color_factors is None else color_factors.to(device)
        )
        return features["pooled"].to_array(), features["layers"].to_array() if "layers" in features else None

    @torch.inference_mode()
    def submit_crops(
        self, crops: Tensor, color_factors: Tensor | None, has_layers: bool = True
    ) -> dict[str, PendingFeatures]:
        """Start to embed the inputs of `preprocess_crops`, which are on the device, without waiting for it.

        Returns "pooled" and, with `has_layers` and any `layers`, also "layers".
        """
        spec = self.intermediate_spec if has_layers else NO_INTERMEDIATES
        images = preprocess_crops(crops, color_factors, self.info.preprocess)
        if self.vision:
            pooled, layers = self._run_image_tower(self.vision, images, spec)
        else:
            capture = self.teacher.capture_intermediates(spec.layer_indices, self._pool_intermediate_tokens)
            with capture as intermediates, self.device_context.autocast():
                pooled = self.teacher.encode_image(images)
            layers = torch.stack(intermediates, 1) if intermediates else None
        features = {"pooled": PendingFeatures(F.normalize(pooled.float(), dim=1))}
        if layers is not None:
            features["layers"] = PendingFeatures(layers)
        return features

    def _run_image_tower(
        self, tower: VisionTower, images: Tensor, spec: IntermediateSpec
    ) -> tuple[Tensor, Tensor | None]:
        image_count = len(images)
        if not (self._compiled_block and MIN_COMPILED_FILL * self.batch_size <= image_count <= self.batch_size):
            return tower(images, spec)
        # One compiled shape serves every batch, so a resumed build runs the same kernels.
        if image_count < self.batch_size:
            images = F.pad(images, (0, 0, 0, 0, 0, 0, 0, self.batch_size - image_count))
        tower.stack.forward_block = self._compiled_block
        try:
            pooled, layers = tower(images, spec)
        finally:
            tower.stack.forward_block = forward_block
        return pooled[:image_count], None if layers is None else layers[:image_count]

    def encode_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Tokenize and embed `texts`. Returns L2-normalized embeddings [N, D]."""
        return self.encode_tokens(self.teacher.tokenizer(list(texts)))

    def encode_tokens(self, tokens: Tensor, on_progress: Callable[[int], None] = lambda _: None) -> np.ndarray:
        """Embed `tokens` [N, T] as `submit_tokens` does. Returns L2-normalized embeddings [N, D]."""
        return self.submit_tokens(tokens, on_progress).to_array()

    @torch.inference_mode()
    def submit_tokens(self, tokens: Tensor, on_progress: Callable[[int], None] = lambda _: None) -> PendingFeatures:
        """Start to embed the host's `tokens` [N, T], calling `on_progress` with each batch's size.

        Texts are batched by length, to minimize padding.
        """
        lengths, order = self._get_text_lengths(tokens).sort(stable=True)
        is_cpu = self.device_context.device.type == "cpu"
        max_token_count = self.batch_size * (CPU_TOKENS_PER_IMAGE if is_cpu else ACCELERATOR_TOKENS_PER_IMAGE)
        sorted_tokens = self._upload_tensor(tokens[order, : int(lengths[-1])])
        batches = []
        for start, stop in _divide_by_length(lengths.numpy(), max_token_count):
            batch = sorted_tokens[start:stop, : int(lengths[stop - 1])].contiguous()
            with self.device_context.autocast():
                pooled = self.text(batch)[0] if self.text else self.teacher.encode_text(batch)
            batches.append(F.normalize(pooled.float(), dim=1).half())
            on_progress(stop - start)
        return PendingFeatures(torch.cat(batches)[self._upload_tensor(order.argsort())])

    def _upload_tensor(self, tensor: Tensor) -> Tensor:
        # A copy from pageable memory would wait for the queued kernels.
        return copy_to_device(
            tensor.pin_memory() if self.device_context.is_cuda else tensor, self.device_context.device
        )

    def _get_text_lengths(self, tokens: Tensor) -> Tensor:
        """Return the length to which each row of `tokens` can be truncated without changing its embedding."""
        if self.text:
            return get_text_lengths(tokens, self.text.config)
        pad_id = self.teacher.get_trimmable_pad_id()
        if pad_id is None:
            return torch.full((len(tokens),), tokens.shape[1])
        return find_last_token_index(tokens, pad_id) + 1

    def _pool_intermediate_tokens(self, tokens: Tensor) -> Tensor:
        num_prefix_tokens = tokens.shape[1] - self.info.patches_per_side**2
        return pool_tokens_to_grid(tokens.float(), self.intermediate_spec.grid, num_prefix_tokens)


def _divide_by_length(lengths: np.ndarray, max_token_count: int) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each batch of the ascending `lengths` that has up to `max_token_count` tokens."""
    start = 0
    while start < len(lengths):
        candidates = lengths[start : start + max_token_count]
        padded_sizes = candidates * np.arange(1, len(candidates) + 1)
        stop = start + max(1, int(padded_sizes.searchsorted(max_token_count, "right")))
        yield start, stop
        start = stop
