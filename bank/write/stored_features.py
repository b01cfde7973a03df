"""Parsing --layers and --tokens, and estimating the disk space of the features. This module does not import torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from loopclip.models.config import TeacherInfo
from loopclip.runtime.errors import UserError

FLOAT16_BYTES = 2
VIEW_METADATA_BYTES = 100  # the key and the augmentation parameters of one view


def format_layers_option(layers: str | Sequence[int] | None) -> str | None:
    """Convert a sequence of `layers` to the string that --layers takes. A string or None is returned unchanged."""
    if layers is None or isinstance(layers, str):
        return layers
    return ",".join(map(str, layers)) or "none"


def parse_layers(layers: str | None, depth: int) -> tuple[int, ...]:
    """Return the sorted layer indices that `layers` selects. None and "all" select all `depth` layers."""
    if layers == "none":
        return ()
    if layers is None or layers == "all":
        return tuple(range(depth))
    words = layers.replace(",", " ").split()
    if not words or not all(re.fullmatch(r"\d{1,4}", word) for word in words):
        raise UserError(f"--layers {layers} is not valid. Use all, none, or layer indices from 0, as in 0,2.")
    return tuple(sorted(set(map(int, words))))


def parse_tokens(tokens: str, layer_indices: Sequence[int], patches_per_side: int) -> int:
    """Return the side of the patch grid that `tokens` stores for each of `layer_indices`. "cls" gives 0."""
    if tokens == "cls":
        return 0
    if not layer_indices:
        raise UserError(f"--tokens {tokens} applies to stored layers, and this bank stores no layers. Omit --tokens.")
    if tokens == "all":
        return patches_per_side
    match = re.fullmatch(r"grid:(\d{1,4})", tokens)
    if not match or int(match[1]) == 0:
        raise UserError(f"--tokens {tokens} is not valid. Use cls, all, or grid:N with N of at least 1.")
    return int(match[1])


def resolve_stored_layers(layers: str | None, tokens: str, teacher: TeacherInfo) -> tuple[tuple[int, ...], int]:
    """Parse `layers` and `tokens` and check them against `teacher`. Returns the layer indices and the grid side."""
    if not teacher.depth and layers not in (None, "none"):
        raise UserError(f"--layers {layers}: {teacher.name} has no transformer layers to store. Use --layers none.")
    layer_indices = parse_layers(layers, teacher.depth)
    if any(index >= teacher.depth for index in layer_indices):
        raise UserError(f"--layers {layers} is out of range for {teacher.name}. Use 0 to {teacher.depth - 1}.")
    grid_side = parse_tokens(tokens, layer_indices, teacher.patches_per_side)
    if grid_side > teacher.patches_per_side:
        raise UserError(
            f"--tokens {tokens} is out of range for {teacher.name}. Use N from 1 to {teacher.patches_per_side}."
        )
    return layer_indices, grid_side


@dataclass(frozen=True, kw_only=True)
class FeatureSizeEstimator:
    """Estimates the bytes that a bank needs for features."""

    embed_dim: int
    width: int  # of the teacher's image tower
    layer_count: int  # of stored layers
    grid_side: int
    layer_view_count: int  # layers are stored for the view indices below this

    @property
    def embedding_bytes(self) -> int:
        """Each embedding is stored twice: in Zarr and in Parquet."""
        return 2 * FLOAT16_BYTES * self.embed_dim

    def estimate_view_bytes(self, view_indices: range) -> int:
        """Return the bytes of the views `view_indices` of one image."""
        layer_bytes = FLOAT16_BYTES * self.layer_count * (1 + self.grid_side**2) * self.width
        layer_view_count = sum(index < self.layer_view_count for index in view_indices)
        return len(view_indices) * (self.embedding_bytes + VIEW_METADATA_BYTES) + layer_view_count * layer_bytes

    def estimate_text_bytes(self, text_length: float) -> float:
        """Return the bytes of one text of `text_length` characters, which is also stored twice, and its embedding."""
        return self.embedding_bytes + 2 * text_length
