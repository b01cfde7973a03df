"""Joining the image tower of one run and the text tower of another into one model."""

import dataclasses

from loopclip.distill.runs.loading import LoadedModel
from loopclip.runtime.errors import UserError
from loopclip.runtime.seeding import hash_json


def join_runs(image_model: LoadedModel, text_model: LoadedModel) -> LoadedModel:
    """Return `image_model` with the text tower and tokenizer of `text_model`. Its student is modified in place."""
    for model in (image_model, text_model):
        # An adaptation's towers were changed together, and no longer embed as the teacher does.
        if model.run is None or model.adaptation_directories:
            raise UserError(f"--text-run joins two runs of `distill`, and {model.name} is not one.")
    assert image_model.run and image_model.config and text_model.run
    image_teacher = image_model.teacher
    text_teacher = text_model.teacher
    if (image_teacher.weights_sha256 or image_teacher.name) != (text_teacher.weights_sha256 or text_teacher.name):
        raise UserError(
            f"{image_model.name} and {text_model.name} have different teachers ({image_teacher.name} and "
            f"{text_teacher.name}, whose weights differ), so their embeddings cannot be compared. "
            "Distill both towers from one teacher."
        )
    if image_model.name == text_model.name:
        raise UserError(
            f"Both runs are named {image_model.name}. To export one run's two towers, leave out --text-run."
        )
    if image_model.config.frozen_vision:
        raise UserError(f"{image_model.name} trained no image tower. Give the image run first, then --text-run.")
    text_config = text_model.run.run_config.shape.text
    if text_config is None:
        raise UserError(f"--text-run {text_model.name} trained no text tower. Train one with --recipe text.")
    image_model.embedder.model.text = text_model.embedder.model.text
    image_model.embedder.tokenizer = text_model.embedder.tokenizer
    return dataclasses.replace(
        image_model,
        content_hash=hash_json(image_model.content_hash, text_model.content_hash),
        config=image_model.config.model_copy(update={"text": text_config}),
    )
