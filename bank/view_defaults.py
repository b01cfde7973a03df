"""The default view counts, used when --views or --layers is not given. This module does not import torch."""

TOTAL_VIEW_COUNT = 256_000  # over all training images, on CUDA
MAX_DEFAULT_VIEW_COUNT = 64  # of one image
DEFAULT_LAYER_VIEW_COUNT = 2  # the first views, whose intermediate features are stored


def get_default_view_count(device_type: str, image_count: int) -> int:
    """Return the number of views for each of `image_count` training images. Each view costs one teacher pass."""
    if device_type != "cuda" or image_count == 0:
        return 1
    return max(1, min(TOTAL_VIEW_COUNT // image_count, MAX_DEFAULT_VIEW_COUNT))
