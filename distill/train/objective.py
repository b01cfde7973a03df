"""The distillation loss: a run's loss terms applied to a batch, with the parameters that only the loss uses."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopclip.distill.losses.terms import (
    TEMPERATURE,
    ImageTextPairs,
    LossInputs,
    ModalityEmbeddings,
    Padding,
    get_required_inputs,
    get_trainable_terms,
)
from loopclip.distill.student import StudentConfig
from loopclip.distill.train.batches import Batch, TextBatch
from loopclip.models.config import TeacherInfo

SIMPLEX_COUNT = 64
SIMPLEX_VERTEX_COUNT = 5


class StudentOutputs(NamedTuple):
    """The student's embeddings of a batch, before normalization."""

    images: Tensor
    layer_errors: Tensor | None  # from `DistillationLoss.compute_layer_errors`
    texts: Tensor | None  # of the captions
    unpaired_texts: Tensor | None = None


class DistillationLoss(nn.Module):
    """Computes the terms named in `weights`, with projections where `config`'s widths differ from `teacher`'s."""

    def __init__(
        self, weights: Mapping[str, float], config: StudentConfig, teacher: TeacherInfo, batch_size: int, seed: int
    ) -> None:
        super().__init__()
        self.terms = get_trainable_terms(weights)
        self.teacher_scale = teacher.logit_scale or 1.0
        self.siglip_scale = nn.Parameter(torch.tensor(math.log(10.0)))
        self.siglip_bias = nn.Parameter(torch.tensor(-10.0))
        self.icl_scale = nn.Parameter(torch.tensor(math.log(1 / TEMPERATURE)))
        layer_width = teacher.width if "layers" in get_required_inputs(weights) else config.vision.width
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.image_projection = _create_projection(config.embed_dim, teacher.embed_dim)
            self.text_projection = _create_projection(config.embed_dim, teacher.embed_dim)
            self.layer_projection = _create_projection(config.vision.width, layer_width)
            # The vertices of each simplex. Batches are shuffled, so fixed batch indices are random sets of images.
            vertex_indices = torch.rand(SIMPLEX_COUNT, batch_size).argsort(1)[:, :SIMPLEX_VERTEX_COUNT]
            self.corners = nn.Buffer(vertex_indices, persistent=False)

    def compute_layer_errors(self, layers: Tensor, batch: Batch) -> Tensor:
        """Return each image's mean squared error between the student's `layers` and `batch.layers`.

        This is separate from `forward`, so that the ranks gather one value for each image and not whole layers.
        """
        assert batch.layers is not None
        return (self.layer_projection(layers) - batch.layers.float()).square().flatten(1).mean(1)

    def forward(self, outputs: StudentOutputs, batch: Batch, logit_scale: Tensor) -> dict[str, Tensor]:
        """Return each term's unweighted value for the student's `outputs` on `batch`. `logit_scale` is a logarithm."""
        image = _build_modality_embeddings(outputs.images, self.image_projection, batch.pooled, batch.same_image)
        trained_modalities = [image]
        pairs = None
        captions = batch.captions
        if captions:
            padding = Padding(captions.is_padding)
            is_frozen = outputs.texts is None  # the text tower is the teacher's
            embeddings = captions.pooled if is_frozen else outputs.texts
            assert embeddings is not None
            projection = nn.Identity() if is_frozen else self.text_projection
            text = _build_modality_embeddings(embeddings, projection, captions.pooled, captions.same_text)
            text = text._replace(padding=padding)
            if not is_frozen and captions.pooled is not None:
                trained_modalities.append(text)
            captioned_image = image if captions.batch_indices is None else _select_items(image, captions.batch_indices)
            logits = padding.mask_logits(logit_scale.exp() * captioned_image.student @ text.student.T)
            pairs = ImageTextPairs(captioned_image, text, captions.match_mask, logits, self.teacher_scale)
        if batch.texts and outputs.unpaired_texts is not None:
            trained_modalities.append(self._build_unpaired_texts(outputs.unpaired_texts, batch.texts))
        consensus = None if batch.consensus is None else _l2_normalize(batch.consensus)
        return self._compute_terms(
            trained_modalities, image=image, pairs=pairs, layer_errors=outputs.layer_errors, consensus=consensus
        )

    def compute_text_terms(self, embeddings: Tensor, batch: TextBatch) -> dict[str, Tensor]:
        """Return each term's unweighted value for the student's `embeddings` of a `batch` with no images."""
        texts = self._build_unpaired_texts(embeddings, batch)
        return self._compute_terms([texts], image=None, pairs=None, layer_errors=None, consensus=None)

    def _build_unpaired_texts(self, embeddings: Tensor, batch: TextBatch) -> ModalityEmbeddings:
        is_duplicate = torch.eye(len(embeddings), dtype=torch.bool, device=embeddings.device)
        return _build_modality_embeddings(embeddings, self.text_projection, batch.pooled, is_duplicate)

    def _compute_terms(self, trained_modalities: list[ModalityEmbeddings], **other_inputs: Any) -> dict[str, Tensor]:
        loss_tensors = dict(self.named_parameters(recurse=False)) | dict(self.named_buffers())
        inputs = LossInputs(trained_modalities=trained_modalities, loss_tensors=loss_tensors, **other_inputs)
        values = {}
        for name, term in self.terms.items():
            if "captions" in term.required_inputs and not inputs.pairs:
                # A batch from a mixed bank may have no captioned image. This zero still has a gradient.
                values[name] = trained_modalities[0].student.sum() * 0
            else:
                values[name] = term.formula(inputs)
        return values


def _create_projection(input_dim: int, output_dim: int) -> nn.Module:
    return nn.Identity() if input_dim == output_dim else nn.Linear(input_dim, output_dim)


def _build_modality_embeddings(
    student: Tensor, projection: nn.Module, teacher: Tensor | None, is_duplicate: Tensor
) -> ModalityEmbeddings:
    """Normalize the `student` embeddings, their `projection` and the `teacher` embeddings."""
    normalized = _l2_normalize(student)
    # An image-only teacher has no text embeddings, and validation rejects the terms that would read them.
    return ModalityEmbeddings(
        normalized,
        normalized if isinstance(projection, nn.Identity) else _l2_normalize(projection(student)),
        student[:, :0] if teacher is None else _l2_normalize(teacher),
        is_duplicate,
    )


def _select_items(embeddings: ModalityEmbeddings, indices: Tensor) -> ModalityEmbeddings:
    return ModalityEmbeddings(
        embeddings.student[indices],
        embeddings.projected[indices],
        embeddings.teacher[indices],
        embeddings.is_duplicate[indices][:, indices],
    )


def _l2_normalize(embeddings: Tensor) -> Tensor:
    return F.normalize(embeddings.float(), dim=1)
