"""A teacher's residual stream on a calibration sample, and a PCA basis for it (after SliceGPT, Ashkboos et al.)."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from loopclip.models.towers import Tower

INPUT_CHUNK_SIZE = 16
BASIS_TOKEN_COUNT = 4096  # from each hidden state


def collect_hidden_states(teacher: Tower, inputs: Tensor) -> list[Tensor]:
    """Return the residual stream [N, T, W] of `teacher` on `inputs`: after the stem, each attention and each MLP."""
    dtype = teacher.stack.dtype
    chunks: list[list[Tensor]] = [[] for _ in range(1 + 2 * teacher.stack.schedule.depth)]
    for input_chunk in inputs.split(INPUT_CHUNK_SIZE):
        x = teacher.embed_tokens(input_chunk)
        chunks[0].append(x.to(dtype))
        for layer_index, (attention, mlp) in enumerate(teacher.stack.iterate_layer_activations(x)):
            chunks[2 * layer_index + 1].append(attention.output.to(dtype))
            chunks[2 * layer_index + 2].append(mlp.output.to(dtype))
    # Popping frees each state's chunks before the next state is concatenated.
    return [torch.cat(chunks.pop(0)) for _ in range(len(chunks))]


def normalize_without_affine(x: Tensor, eps: float) -> Tensor:
    """Apply LayerNorm to `x` in float32, with no weight or bias."""
    return F.layer_norm(x.float(), x.shape[-1:], eps=eps)


def compute_pca_basis(samples: Iterable[Tensor], width: int) -> Tensor:
    """Compute a basis [W, width] of the principal subspace of the L2-normalized rows of `samples`.

    It is rotated so that every projected vector has a mean of zero, which LayerNorm's centering leaves unchanged.
    """
    moments = []
    for sample in samples:
        rows = sample.flatten(0, -2)
        row_indices = torch.linspace(0, len(rows) - 1, min(len(rows), BASIS_TOKEN_COUNT)).long()
        rows = F.normalize(rows[row_indices].float(), dim=1)
        moments.append((rows.T @ rows / len(rows)).cpu())
    eigenvectors = torch.linalg.eigh(torch.stack(moments).sum(0).double()).eigenvectors
    components = eigenvectors.flip(1)[:, : width - 1].float()
    # The last channel stays zero, and a Householder reflection swaps it with the all-ones direction.
    householder_vector = F.normalize(torch.eye(width)[-1] - width**-0.5, dim=0)
    reflection = torch.eye(width) - 2 * torch.outer(householder_vector, householder_vector)
    return (F.pad(components, (0, width - components.shape[1])) @ reflection).to(sample.device)
