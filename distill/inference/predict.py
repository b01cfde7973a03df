"""`classify` and `score`: the classes that a model gives to images, and its scores on them.

`runs.loading` is imported lazily. It imports open_clip, which takes seconds, and which most exports do not need.
"""

import dataclasses
from collections.abc import Sequence
from itertools import chain

from loopclip.bank.sources import SourceOptions, scan_splits
from loopclip.bank.sources.class_names import get_default_templates, read_templates
from loopclip.bank.sources.filesystem import read_nonempty_lines, to_absolute_path
from loopclip.bank.store.reader import format_class_prompts
from loopclip.bank.teachers.loading import is_teacher_name
from loopclip.distill.inference.image_pipeline import ImageDecoder, start_image_pipeline
from loopclip.distill.inference.images import InputImages
from loopclip.distill.inference.models import find_export_directory, load_inference_model
from loopclip.runtime.console import Progress
from loopclip.runtime.device import create_device_context
from loopclip.runtime.errors import UserError
from loopclip.runtime.sql import Row
from loopclip.runtime.workspace import PathLike


def classify(
    model: PathLike,
    data: PathLike,
    *,
    classes: str | Sequence[str] = (),
    options: SourceOptions | None = None,
    bank: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    home: PathLike | None = None,
) -> list[Row]:
    """Return the nearest class of each image of `data`, among `classes`, `options.class_names` or the source's own."""
    options = options or SourceOptions()
    if isinstance(classes, str):
        classes = [name.strip() for name in classes.split(",") if name.strip()]
    if not classes and options.class_names:
        classes = read_nonempty_lines(to_absolute_path(options.class_names))
    images = InputImages(data, dataclasses.replace(options, class_names=None))
    labeled_source = next((source for source in images.sources.values() if source.templates), None)
    class_names = list(dict.fromkeys(classes or (labeled_source.classes if labeled_source else ())))
    if len(class_names) < 2:
        raise UserError("Name two or more classes, as in --classes cat,dog, or give --class-names FILE.")
    loaded = load_inference_model(model, ["vision", "text"], create_device_context(device, precision), bank, home)
    embedder = loaded.embedder
    templates = labeled_source.templates if labeled_source and not classes else get_default_templates()
    if options.prompts:
        templates = read_templates(to_absolute_path(options.prompts))
    elif loaded.template:
        templates = (loaded.template,)
    class_embeddings = embedder.embed_classes([format_class_prompts(name, templates) for name in class_names]).numpy()
    rows = []
    records = images.iterate_records(0, images.image_count)
    decoder = ImageDecoder(embedder.preprocess, embedder.device_context)
    with (
        start_image_pipeline(records, decoder, lambda: embedder, embedder.batch_size) as batches,
        Progress("embedding", images.image_count, "images") as progress,
    ):
        for result in progress.track(chain.from_iterable(batches)):
            if result.error:
                images.log_skipped_image(result.key, result.error)
                continue
            cosines = class_embeddings @ result.embedding
            rows.append({"key": result.key, "class": class_names[cosines.argmax()], "cosine": cosines.max().item()})
    images.check_skipped_count(images.image_count - len(rows))
    return rows


def score(
    model: PathLike,
    data: PathLike,
    *,
    options: SourceOptions | None = None,
    bank: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    home: PathLike | None = None,
) -> Row:
    """Return the zero-shot and retrieval scores of `model` alone, on the images of `data` that it never trained on."""
    from loopclip.bank.write.inputs import select_evaluation_split
    from loopclip.distill.runs.loading import load_model
    from loopclip.evals.source_scoring import score_source

    if find_export_directory(model, home) and not is_teacher_name(str(model)):
        raise UserError(f"The export {model} does not know which images it trained on. Score its run instead.")
    options = options or SourceOptions()
    source = select_evaluation_split(scan_splits(str(data), options))
    device_context = create_device_context(device, precision)
    loaded = load_model(model, device_context, bank, home, hash_teacher=False).require_text_tower()
    if loaded.template and source.templates and not options.prompts:
        source = dataclasses.replace(source, templates=(loaded.template,))
    metrics = score_source(loaded.embedder, source, loaded.get_training_images())
    return {"model": loaded.name, "dataset": source.name} | metrics
