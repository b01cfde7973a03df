"""The loss formulas, and the registry of loss terms, which holds all that other modules know about a term.

Embeddings are L2-normalized float32 rows. `matches[i, j]` is True if item j is a positive for query i.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from loopclip.distill.losses.presets import LOSS_PRESETS
from loopclip.evals.metrics import compute_contrastive_loss, compute_cross_entropy
from loopclip.ledgers.schema import LOSS_VERSION_SEPARATOR
from loopclip.runtime.errors import UserError

TEMPERATURE = 0.07
TARGET_VOLUME_CV = 0.22
SATURATED_LOGIT = 1e4

RequiredInput = Literal["captions", "teacher's text", "layers", "consensus"]


class Padding(NamedTuple):
    """Marks the items that only give a batch a fixed size. They match no other item, and add nothing to a loss."""

    is_padding: Tensor | None = None  # [N]

    def mask_logits(self, logits: Tensor) -> Tensor:
        """Saturate the rows and columns of padding in `logits` [N, N], so that each has a loss of exactly zero."""
        if self.is_padding is None:
            return logits
        saturated = SATURATED_LOGIT * (2 * torch.eye(len(logits), device=logits.device) - 1)
        return torch.where(self.is_padding[:, None] | self.is_padding, saturated, logits)

    def mask_rows(self, embeddings: Tensor) -> Tensor:
        return embeddings if self.is_padding is None else embeddings.masked_fill(self.is_padding[:, None], 0)

    def rescale_mean(self, mean: Tensor) -> Tensor:
        """Convert a `mean` over all items, to which padding adds zero, to the mean over the others."""
        if self.is_padding is None:
            return mean
        return mean * (len(self.is_padding) / (~self.is_padding).sum().clamp(min=1))


NO_PADDING = Padding()


class ModalityEmbeddings(NamedTuple):
    """The embeddings of the N images, or the N texts, of a batch."""

    student: Tensor
    projected: Tensor  # the student's, projected to the teacher's dimension
    teacher: Tensor
    is_duplicate: Tensor  # [N, N]: items i and j are identical
    padding: Padding = NO_PADDING


class ImageTextPairs(NamedTuple):
    """The N images of a batch that have captions, each paired with one of its captions."""

    image: ModalityEmbeddings
    text: ModalityEmbeddings
    is_match: Tensor  # [N, N]: caption j is one of image i's
    logits: Tensor  # the student's, with the padding of `text` masked
    teacher_scale: float


@dataclass(frozen=True)
class LossInputs:
    """The argument of a term's formula. A field that is not among the term's `required_inputs` may be None."""

    image: ModalityEmbeddings
    trained_modalities: list[ModalityEmbeddings]  # images, captions and unpaired texts, if their tower is trained
    loss_tensors: Mapping[str, Tensor]  # the parameters and buffers of the loss itself
    pairs: ImageTextPairs
    layer_errors: Tensor  # [B]: the mean squared difference from the stored layers
    consensus: Tensor


@dataclass(frozen=True)
class LossTerm:
    formula: Callable[[LossInputs], Tensor]
    required_inputs: tuple[RequiredInput, ...] = ()
    matches_teacher_embeddings: bool = False  # each trained tower is compared with the teacher's same tower
    anchors_embedding_basis: bool = False  # keeps both towers in the teacher's basis in some other way
    trains_logit_scale: bool = False
    is_capturable: bool = True  # the formula never synchronizes, and applies the `padding` of texts
    min_batch_size: int = 2
    get_versioned_name: Callable[[], str] | None = None  # of a custom term: its name and a hash of its code


def compute_kl_loss(teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
    """Compute KL(softmax(`teacher_logits`) ‖ softmax(`student_logits`)), averaged over rows."""
    student_log_probs = student_logits.log_softmax(1)
    teacher_log_probs = teacher_logits.log_softmax(1)
    return F.kl_div(student_log_probs, teacher_log_probs, reduction="batchmean", log_target=True)


def compute_affinity_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Compute the KL loss between the image-image similarities of `teacher` and of `student`.

    The diagonal is masked, because it would take nearly all the probability mass.
    """
    diagonal = torch.eye(len(student), dtype=torch.bool, device=student.device)
    logits = [(x @ x.T / TEMPERATURE).masked_fill(diagonal, -SATURATED_LOGIT) for x in (teacher, student)]
    return compute_kl_loss(*logits)


def compute_volume_cv_loss(embeddings: Tensor, vertex_indices: Tensor) -> Tensor:
    """Compute the squared error of the coefficient of variation of 4-simplex volumes from `TARGET_VOLUME_CV`.

    `vertex_indices` [simplices, 5] are rows of `embeddings`.
    """
    vertices = embeddings[vertex_indices]
    edges = vertices[:, 1:] - vertices[:, :1]
    volumes = (torch.linalg.det(edges @ edges.mT).clamp(min=0) / 576 + 1e-12).sqrt()  # 576 = (4!)²
    return (volumes.std() / (volumes.mean() + 1e-8) - TARGET_VOLUME_CV) ** 2


def compute_crd_loss(teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
    """Compute CLIP-KD's contrastive relational distillation: the KL loss on image-text logits, in both directions."""
    return (compute_kl_loss(teacher_logits, student_logits) + compute_kl_loss(teacher_logits.T, student_logits.T)) / 2


def _create_per_modality_term(formula: Callable[[ModalityEmbeddings, LossInputs], Tensor]) -> LossTerm:
    """Create a term that sums `formula`, a mean over items, over the trained modalities."""

    def sum_modalities(inputs: LossInputs) -> Tensor:
        means = [modality.padding.rescale_mean(formula(modality, inputs)) for modality in inputs.trained_modalities]
        return torch.stack(means).sum()

    return LossTerm(sum_modalities, matches_teacher_embeddings=True)


def _compute_mse_term(modality: ModalityEmbeddings, inputs: LossInputs) -> Tensor:
    return F.mse_loss(modality.padding.mask_rows(modality.projected), modality.padding.mask_rows(modality.teacher))


def _compute_infonce_term(modality: ModalityEmbeddings, inputs: LossInputs) -> Tensor:
    logits = modality.padding.mask_logits(modality.projected @ modality.teacher.T / TEMPERATURE)
    return compute_contrastive_loss(logits, modality.is_duplicate)


def _compute_siglip_term(modality: ModalityEmbeddings, inputs: LossInputs) -> Tensor:
    scale = inputs.loss_tensors["siglip_scale"].exp()
    bias = inputs.loss_tensors["siglip_bias"]
    logits = modality.padding.mask_logits(scale * modality.projected @ modality.teacher.T + bias)
    return -F.logsigmoid(torch.where(modality.is_duplicate, logits, -logits)).sum() / len(logits)


def _compute_clip_term(inputs: LossInputs) -> Tensor:
    pairs = inputs.pairs
    return pairs.text.padding.rescale_mean(compute_contrastive_loss(pairs.logits, pairs.is_match))


def _compute_crd_term(inputs: LossInputs) -> Tensor:
    pairs = inputs.pairs
    padding = pairs.text.padding
    teacher_logits = padding.mask_logits(pairs.image.teacher @ pairs.text.teacher.T * pairs.teacher_scale)
    return padding.rescale_mean(compute_crd_loss(teacher_logits, pairs.logits))


def _compute_icl_term(inputs: LossInputs) -> Tensor:
    """Compute CLIP-KD's interactive contrastive loss, of each student tower against the teacher's other tower."""
    pairs = inputs.pairs
    padding = pairs.text.padding
    scale = inputs.loss_tensors["icl_scale"].exp()
    image_logits = padding.mask_logits(scale * pairs.image.projected @ pairs.text.teacher.T)
    text_logits = padding.mask_logits(scale * pairs.text.projected @ pairs.image.teacher.T)
    image_to_text = compute_cross_entropy(image_logits, pairs.is_match)
    text_to_image = compute_cross_entropy(text_logits, pairs.is_match.T)
    return padding.rescale_mean((image_to_text + text_to_image) / 2)


LOSS_TERMS: dict[str, LossTerm] = {
    "mse": _create_per_modality_term(_compute_mse_term),
    "infonce": _create_per_modality_term(_compute_infonce_term),
    "siglip": _create_per_modality_term(_compute_siglip_term),
    "affinity": LossTerm(lambda inputs: compute_affinity_loss(inputs.image.student, inputs.image.teacher)),
    "geo": LossTerm(
        lambda inputs: compute_volume_cv_loss(inputs.image.student, inputs.loss_tensors["corners"]),
        is_capturable=False,  # CUDA's batched determinant may synchronize
        min_batch_size=6,
    ),
    "consensus": LossTerm(
        lambda inputs: F.mse_loss(inputs.image.projected, inputs.consensus), required_inputs=("consensus",)
    ),
    "clip": LossTerm(_compute_clip_term, required_inputs=("captions",), trains_logit_scale=True),
    "fd": _create_per_modality_term(_compute_mse_term),  # CLIP-KD's name for "mse"
    "crd": LossTerm(_compute_crd_term, required_inputs=("captions", "teacher's text"), trains_logit_scale=True),
    "icl": LossTerm(_compute_icl_term, required_inputs=("captions", "teacher's text"), anchors_embedding_basis=True),
    "am": LossTerm(lambda inputs: inputs.layer_errors.mean(), required_inputs=("layers",)),
}
CUSTOM_LOSS_TERMS: dict[str, LossTerm] = {}  # by name, as `loss_term` registers them
# Loading or exporting a run needs no custom code, so a term that this process lacks gets this placeholder.
_UNREGISTERED_TERM = LossTerm(lambda inputs: torch.full((), math.nan))


def get_loss_terms(weights: Mapping[str, float]) -> list[LossTerm]:
    """Look up the term of each key of `weights`, to read its properties. Training uses `get_trainable_terms`."""
    return [
        LOSS_TERMS.get(key) or CUSTOM_LOSS_TERMS.get(key.partition(LOSS_VERSION_SEPARATOR)[0], _UNREGISTERED_TERM)
        for key in weights
    ]


def get_trainable_terms(weights: Mapping[str, float]) -> dict[str, LossTerm]:
    """Map each key of `weights` to its term. Raises `UserError` if a custom term is missing or its code changed."""
    terms = dict(zip(weights, get_loss_terms(weights), strict=True))
    for key, term in terms.items():
        name = key.partition(LOSS_VERSION_SEPARATOR)[0]
        if term is _UNREGISTERED_TERM or _get_versioned_name(name) != key:
            cause = "is not registered here" if term is _UNREGISTERED_TERM else "has changed since the run began"
            raise UserError(
                f"This run trains with the loss term {name!r}, which {cause}. "
                "Continue it from the Python program that started it, or start another run."
            )
    return terms


def are_terms_capturable(weights: Mapping[str, float]) -> bool:
    """Return whether a CUDA graph can hold every term of `weights`. Nothing is assumed of a custom term."""
    return all(key in LOSS_TERMS and LOSS_TERMS[key].is_capturable for key in weights)


def get_required_inputs(weights: Mapping[str, float]) -> set[RequiredInput]:
    """Return the union of the inputs that the terms of `weights` require."""
    return {required for term in get_loss_terms(weights) for required in term.required_inputs}


def resolve_loss_weights(arm: str, loss: str | Mapping[str, float] | None) -> tuple[str, dict[str, float]]:
    """Return the ledger's name for the loss, and its nonzero weights by versioned term name.

    `loss` is a mapping or TERM=WEIGHT,… text. If it is None, the weights are those of the preset `arm`.
    """
    if loss is None:
        if arm not in LOSS_PRESETS:
            raise UserError(f"Unknown arm {arm!r}. Use one of {', '.join(LOSS_PRESETS)}, or --loss TERM=WEIGHT,….")
        return arm, {term: float(weight) for term, weight in sorted(LOSS_PRESETS[arm].items())}
    pairs = [part.partition("=")[::2] for part in loss.split(",")] if isinstance(loss, str) else list(loss.items())
    try:
        weights = {term.strip().lower(): float(weight) for term, weight in pairs}
    except ValueError:
        raise UserError(f"--loss {loss}: write each term with its weight, as in infonce=1,mse=1000.") from None
    unknown_terms = weights.keys() - LOSS_TERMS.keys() - CUSTOM_LOSS_TERMS.keys()
    if unknown_terms:
        raise UserError(
            f"Unknown loss term {min(unknown_terms)!r}. The terms are {', '.join(LOSS_TERMS | CUSTOM_LOSS_TERMS)}. "
            "In Python, loopclip.loss_term adds your own."
        )
    has_duplicates = len(weights) < len(pairs)
    if has_duplicates or not all(0 <= weight < math.inf for weight in weights.values()) or not any(weights.values()):
        raise UserError(f"--loss {loss}: name each term once, with no weight below 0 and at least one above 0.")
    weights = {term: weight for term, weight in sorted(weights.items()) if weight}
    name = ",".join(f"{term}={weight:g}" for term, weight in weights.items())
    return name, {_get_versioned_name(term): weight for term, weight in weights.items()}


def _get_versioned_name(name: str) -> str:
    term = LOSS_TERMS.get(name) or CUSTOM_LOSS_TERMS.get(name)
    return term.get_versioned_name() if term and term.get_versioned_name else name
