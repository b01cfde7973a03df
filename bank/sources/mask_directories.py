"""Detection of the directories that hold a segmentation data set's masks, so that they are not read as classes."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator

from loopclip.bank.sources.filesystem import normalize_split_name
from loopclip.bank.sources.split_names import split_into_words

# These are words as `split_into_words` returns them: JPEGImages is "jpeg" and "images".
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpeg"}
MASK_WORDS = {"mask", "masks", "segmentation", "segmentations", "trimaps", "annotation", "annotations", "labels"}
MASK_WORDS |= {"label", "gt", "groundtruth", "ground", "truth"}
MASK_QUALIFIERS = {"class", "object", "aug", "raw", "png", "visualization"}  # as in SegmentationClassAug
PLAUSIBLE_CLASS_NAMES = {"label", "annotation", "ground"}  # as among the classes `button`, `image` and `label`
MAX_AUXILIARY_DIRECTORY_COUNT = 4  # more than this are classes


def find_mask_directories(
    sibling_names: Collection[str], iterate_image_names: Callable[[str], Iterator[str]]
) -> set[str]:
    """Return those of `sibling_names` that hold masks, such as `masks` beside `images` or `train_masks` beside `train`.

    `iterate_image_names` yields the file names of the images below one sibling.

    A sibling with images that is named for neither images, masks nor a split normally shows that all the siblings are
    classes. But if the masks' file names match the images', it holds auxiliary maps such as `depth`, and is returned.
    """
    name_words = {name: set(split_into_words(name)) for name in sibling_names}
    split_words = {
        name: words - IMAGE_WORDS
        for name, words in name_words.items()
        if words and all(map(normalize_split_name, words - IMAGE_WORDS))
    }
    candidate_names = {
        name
        for name, words in name_words.items()
        if words & MASK_WORDS and words - MASK_WORDS - MASK_QUALIFIERS - IMAGE_WORDS in split_words.values()
    }
    # `labels` or `annotations` may hold text files instead.
    mask_names = {name for name in candidate_names if any(iterate_image_names(name))}
    if not mask_names:
        return set()
    other_names = {
        name for name in name_words.keys() - split_words.keys() - candidate_names if any(iterate_image_names(name))
    }
    if not other_names:
        return mask_names
    if len(other_names) > MAX_AUXILIARY_DIRECTORY_COUNT:
        return set()

    def collect_image_ids(directory_names: Iterable[str]) -> set[tuple[str, ...]]:
        return {_get_image_id(file_name) for name in directory_names for file_name in iterate_image_names(name)}

    mask_ids = collect_image_ids(name for name in mask_names if name.lower() not in PLAUSIBLE_CLASS_NAMES)
    image_ids = collect_image_ids(name for name, words in split_words.items() if not words)
    return mask_names | other_names if 2 * len(mask_ids & image_ids) > len(mask_ids) else set()


def _get_image_id(file_name: str) -> tuple[str, ...]:
    """Return the numbers in `file_name`, or else its first word, so that `img_07.jpg` matches `07_mask.png`."""
    stem = file_name.rpartition(".")[0]
    return tuple(re.findall(r"\d+", stem) or re.split(r"[_.-]", stem)[:1])
