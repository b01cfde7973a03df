"""`bank search`: search a bank's images with a text or an image, embedded by its teacher or by a student."""

from pathlib import Path

from loopclip.bank.images import IMAGE_SUFFIXES, UnreadableImageError, decode_image, read_image_bytes
from loopclip.bank.search import find_nearest_images
from loopclip.bank.store.reader import open_bank
from loopclip.bank.transforms import resize_and_center_crop
from loopclip.distill.inference.models import load_inference_model
from loopclip.distill.runs.layout import BANK_TEACHER_SPEC
from loopclip.runtime.device import create_device_context
from loopclip.runtime.errors import UserError
from loopclip.runtime.sql import Row
from loopclip.runtime.workspace import PathLike


def search_bank(
    query: PathLike,
    *,
    model: PathLike = BANK_TEACHER_SPEC,
    top: int = 10,
    bank: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    home: PathLike | None = None,
) -> list[Row]:
    """Return the `top` images of `bank` whose teacher embeddings have the highest cosine similarity to `query`.

    `query` is an image if it is a Path or has an image file's extension, else a text. `model` embeds it on `device` in
    `precision`: a run, an adaptation, an export, or by default the bank's teacher. `bank` defaults to the newest in
    the workspace `home`.
    """
    if top < 1:
        raise UserError(f"--top is {top}. Give at least 1.")
    reader = open_bank(bank, home)
    if not reader.sources:
        raise UserError(f"The bank {reader.name} has no images to search. Add some with `bank add --data`.")
    teacher = reader.teacher
    image = None
    if not isinstance(query, str) or query.lower().endswith(IMAGE_SUFFIXES):
        try:
            image = decode_image(read_image_bytes(Path(query).expanduser()))
        except UnreadableImageError as error:
            raise UserError(f"The query image {query} cannot be read: {error}.") from error
    elif not teacher.has_text:
        raise UserError(f"{teacher.name} has no text tower. Search this bank with an image file.")
    loaded = load_inference_model(
        model,
        ["text" if image is None else "vision"],
        create_device_context(device, precision),
        reader.root if model == BANK_TEACHER_SPEC else None,
        home,
        hash_teacher=True,
    )
    has_other_teacher = loaded.teacher_sha256 not in (None, teacher.weights_sha256 or "")
    if has_other_teacher or loaded.embed_dim != teacher.embed_dim:
        raise UserError(
            f"{loaded.name} does not share the embedding space of {teacher.name}, the teacher of the bank "
            f"{reader.name}. Give a student of that teacher, or another --bank."
        )
    embedder = loaded.embedder
    if image is None:
        embeddings = embedder.embed_texts([str(query)])
    else:
        embeddings = embedder.embed_crops(resize_and_center_crop(image, embedder.preprocess)[None].copy())
    return find_nearest_images(reader, embeddings[0].tolist(), top)
