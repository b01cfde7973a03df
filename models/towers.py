"""Image and text towers (a stem, a looped transformer, a final norm, pooling and a head), and their token helpers.

Shapes: B is the batch size, T the sequence length, W the width and S the image size.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopclip.models.config import TextConfig, TowerConfig, VisionConfig
from loopclip.models.transformer import (
    SHARED_TENSOR_NAMES,
    LayerHooks,
    LoopedTransformer,
    apply_activation,
    create_normal_parameter,
    gather_token,
    gather_tokens,
)

Tokenizer = Callable[[list[str]], Tensor]


class IntermediateSpec(NamedTuple):
    """Which layers' outputs a forward pass returns: CLS, and the patches averaged to `grid` × `grid` cells."""

    layer_indices: Sequence[int] = ()
    grid: int = 0


NO_INTERMEDIATES = IntermediateSpec()


class AttentionPool(nn.Module):
    """SigLIP's attention pooling. Its learned query and its key projection are folded into one vector per head."""

    def __init__(self, config: TowerConfig, generator: torch.Generator | None) -> None:
        super().__init__()
        width = config.width
        mlp_width = config.pool_neurons
        self.activation = config.activation
        self.queries = create_normal_parameter(generator, width**-0.5, config.pool_heads, width)
        self.value_weight = create_normal_parameter(generator, width**-0.5, width, width)
        self.out_weight = create_normal_parameter(generator, width**-0.5, width, width)
        self.norm = nn.LayerNorm(width, config.eps)
        self.up_weight = create_normal_parameter(generator, width**-0.5, mlp_width, width)
        self.down_weight = create_normal_parameter(generator, mlp_width**-0.5, width, mlp_width)
        self.out_bias = nn.Parameter(torch.zeros(width))
        self.down_bias = nn.Parameter(torch.zeros(width))
        self.up_bias = nn.Parameter(torch.zeros(mlp_width))

    def forward(self, tokens: Tensor) -> Tensor:
        """Pool `tokens` [B, T, W] to [B, W]."""
        return self.add_mlp(self.forward_attention(tokens))

    def forward_attention(self, tokens: Tensor) -> Tensor:
        # Values are linear in the tokens, so each head averages first and projects one vector.
        means = (tokens @ self.queries.T).softmax(1).mT @ tokens  # [B, heads, W]
        values = means.transpose(0, 1) @ self.value_weight.unflatten(0, (len(self.queries), -1)).mT
        return F.linear(values.transpose(0, 1).flatten(1), self.out_weight, self.out_bias)

    def forward_per_token(self, tokens: Tensor) -> Tensor:
        """Pool each of `tokens` as a sequence of length 1."""
        return self.add_mlp(F.linear(F.linear(tokens, self.value_weight), self.out_weight, self.out_bias))

    def add_mlp(self, x: Tensor) -> Tensor:
        hidden = apply_activation(F.linear(self.norm(x), self.up_weight, self.up_bias), self.activation)
        return x + F.linear(hidden, self.down_weight, self.down_bias)


class Tower(nn.Module):
    """The parts that image and text towers share. Subclasses implement `embed_tokens`."""

    positions: nn.Parameter
    num_prefix_tokens = 0  # learned tokens that precede the input's

    def __init__(self, config: TowerConfig, embed_dim: int, generator: torch.Generator | None) -> None:
        super().__init__()
        self.config = config
        self.stack = LoopedTransformer(config, generator)
        self.norm = nn.LayerNorm(config.width, config.eps)
        self.attention_pool = AttentionPool(config, generator) if config.pooling == "attention" else None
        self.head = create_normal_parameter(generator, config.width**-0.5, config.width, embed_dim)
        self.head_bias = nn.Parameter(torch.zeros(embed_dim)) if config.head_bias else None

    def set_device_and_dtype(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Move the tower to `device`, and run its matmuls in `dtype`. Parameters stay float32."""
        self.stack.dtype = dtype
        return self.to(device)

    def copy_outside_stack(self, source: "Tower") -> None:
        """Copy the stem, the final norm, the pooling and the head of `source`."""
        state = {name: tensor for name, tensor in source.state_dict().items() if not name.startswith("stack.")}
        self.load_state_dict(state, strict=False)

    def freeze_for_inference(self) -> Self:
        """Disable gradients, and cast the blocks' matrices to the compute dtype once instead of on every call."""
        self.requires_grad_(False)
        for block in self.stack.blocks:
            for name in SHARED_TENSOR_NAMES:
                weight = getattr(block, name)
                weight.data = weight.data.to(self.stack.dtype)
        return self

    def embed_tokens(self, inputs: Tensor) -> Tensor:
        """Convert `inputs` to the first layer's tokens [B, T, W]."""
        raise NotImplementedError

    def get_pool_index(self, inputs: Tensor) -> Tensor | None:
        """Return the index [B] of the pooled token of each of `inputs`, or None if pooling reads several tokens."""
        if not self.config.pools_one_token:
            return None
        index = 0 if self.config.pooling == "first" else len(self.positions) - 1
        return torch.full((inputs.shape[0],), index, device=inputs.device)

    def forward(
        self, inputs: Tensor, intermediate_spec: IntermediateSpec = NO_INTERMEDIATES, keep_indices: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the unnormalized embeddings of `inputs` and the intermediates, as `forward_features` describes."""
        # The stack sets its own precision, so a caller's autocast must not round the residual stream.
        with torch.autocast(inputs.device.type, enabled=False):
            features, intermediates = self.forward_features(inputs, intermediate_spec, keep_indices)
            return self.forward_head(features), intermediates

    def forward_features(
        self, inputs: Tensor, intermediate_spec: IntermediateSpec = NO_INTERMEDIATES, keep_indices: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the head's input [B, W], and the outputs [B, layers, 1 + grid², W] that `intermediate_spec` names.

        `keep_indices` [B, K] lists the only image tokens to compute, for patch dropout.
        """
        layer_indices, grid = intermediate_spec
        x = self.embed_tokens(inputs)
        pool_index = self.get_pool_index(inputs)
        if keep_indices is not None:
            x = gather_tokens(x, keep_indices)
        needs_last_patches = grid and self.stack.schedule.depth - 1 in layer_indices
        layer_outputs = self.stack.iterate_layer_outputs(x, None if needs_last_patches else pool_index)
        intermediates = {}
        for layer_index, tokens in enumerate(layer_outputs):
            if layer_index in layer_indices:
                intermediates[layer_index] = pool_tokens_to_grid(tokens, grid, self.num_prefix_tokens)
        # Only images have intermediates, and an image's pooled token is the first, so it is at index 0 in every case.
        pooled = self._pool_patches(tokens) if pool_index is None else self.norm(tokens[:, 0])
        return pooled, torch.stack([intermediates[index] for index in layer_indices], 1) if intermediates else None

    def forward_head(self, features: Tensor) -> Tensor:
        output = features @ self.head if self.head_bias is None else features @ self.head + self.head_bias
        return output.tanh() if self.config.head_tanh else output

    def forward_intermediates(self, inputs: Tensor, hooks: LayerHooks | None = None) -> list[Tensor]:
        """Return all tokens [B, T, W] of `inputs` after each layer, with `hooks` applied."""
        return list(self.stack.iterate_layer_outputs(self.embed_tokens(inputs), None, hooks))

    def project_tokens(self, tokens: Tensor) -> Tensor:
        """Project each of the last layer's `tokens` into the embedding space."""
        tokens = self.norm(tokens)
        return self.forward_head(self.attention_pool.forward_per_token(tokens) if self.attention_pool else tokens)

    def pool_and_project(self, tokens: Tensor, inputs: Tensor) -> Tensor:
        """Compute the embeddings of `inputs` from all of the last layer's `tokens`."""
        pool_index = self.get_pool_index(inputs)
        pooled = self._pool_patches(tokens) if pool_index is None else self.norm(gather_token(tokens, pool_index)[:, 0])
        return self.forward_head(pooled)

    def _pool_patches(self, tokens: Tensor) -> Tensor:
        patches = tokens[:, self.num_prefix_tokens :]
        if self.attention_pool:
            return self.attention_pool(self.norm(patches))
        return self.norm(patches).mean(1) if self.config.pooling == "mean" else self.norm(patches.mean(1))


class VisionTower(Tower):
    config: VisionConfig

    def __init__(self, config: VisionConfig, embed_dim: int, generator: torch.Generator | None) -> None:
        super().__init__(config, embed_dim, generator)
        patch_size = config.patch_size
        width = config.width
        std = width**-0.5
        self.num_prefix_tokens = config.prefix
        self.kernel = create_normal_parameter(generator, 1 / (3 * patch_size), width, 3, patch_size, patch_size)
        # All prefix tokens, concatenated.
        self.class_token = create_normal_parameter(generator, std, config.prefix * width) if config.prefix else None
        self.positions = create_normal_parameter(generator, std, config.tokens, width)  # includes the kernel's bias
        self.pre_norm = nn.LayerNorm(width, config.eps) if config.pre_norm else nn.Identity()

    def embed_tokens(self, inputs: Tensor) -> Tensor:
        """Embed the images `inputs` [B, 3, S, S] with one matmul, which is faster than a strided convolution."""
        patches = patchify(inputs.to(self.stack.dtype), self.config.patch_size)
        tokens = F.linear(patches, self.kernel.to(self.stack.dtype).flatten(1)).float()
        if self.class_token is not None:
            prefix_tokens = self.class_token.view(self.num_prefix_tokens, -1).expand(inputs.shape[0], -1, -1)
            tokens = torch.cat([prefix_tokens, tokens], 1)
        return self.pre_norm(tokens + self.positions)


class TextTower(Tower):
    config: TextConfig

    def __init__(self, config: TextConfig, embed_dim: int, generator: torch.Generator | None) -> None:
        super().__init__(config, embed_dim, generator)
        self.pad_id = config.pad_id
        self.words = create_normal_parameter(generator, 0.02, config.vocabulary, config.width)
        self.positions = create_normal_parameter(generator, 0.01, config.tokens, config.width)

    def trim_tokens(self, tokens: Tensor) -> Tensor:
        return trim_to_longest_text(tokens, self.config)

    def embed_tokens(self, inputs: Tensor) -> Tensor:
        return F.embedding(inputs, self.words) + self.positions[: inputs.shape[1]]

    def get_pool_index(self, inputs: Tensor) -> Tensor | None:
        if self.config.pooling == "end":
            return _find_end_indices(inputs, self.config)
        return super().get_pool_index(inputs)


def patchify(images: Tensor, patch_size: int) -> Tensor:
    """Split `images` [B, 3, S, S] into flattened patches [B, patches, 3 · patch_size²]."""
    grid = images.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size)  # [B, 3, G, G, P, P]
    return grid.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)


def pool_tokens_to_grid(x: Tensor, grid: int, prefix: int = 1) -> Tensor:
    """Pool `x` [B, T, W], which starts with `prefix` learned tokens, to [B, 1 + grid², W].

    The result is CLS (or the mean patch, if there is no CLS), then the patches averaged to `grid` × `grid` cells.
    """
    patches = x[:, prefix:]
    summary_token = x[:, :1].clone() if prefix else patches.mean(1, keepdim=True)
    if grid == 0:
        return summary_token
    return torch.cat([summary_token, average_patches_to_grid(patches, grid)], 1)


def average_patches_to_grid(patches: Tensor, grid: int) -> Tensor:
    """Average `patches` [B, side², W] to [B, grid², W], each cell over the patches that it covers."""
    side = round(patches.shape[1] ** 0.5)
    # A matmul rather than adaptive_avg_pool2d, whose CUDA backward pass is not deterministic.
    positions = torch.arange(side, device=patches.device)
    cells = torch.arange(grid, device=patches.device)[:, None]
    overlaps = ((positions + 1) * grid > cells * side) & (positions * grid < (cells + 1) * side)  # [grid, side]
    axis_weights = overlaps / overlaps.sum(1, keepdim=True)
    return torch.kron(axis_weights, axis_weights).to(patches.dtype) @ patches


def find_last_token_index(tokens: Tensor, pad_id: int) -> Tensor:
    """Return the index [B] of the last of `tokens` [B, T] that is not `pad_id`.

    It is not the index before the first `pad_id`, because CLIP's padding id also encodes "!".
    """
    return ((tokens != pad_id) * torch.arange(tokens.shape[1], device=tokens.device)).amax(1)


def trim_padding(tokens: Tensor, pad_id: int) -> Tensor:
    """Remove the trailing columns of `tokens` [B, T] that hold only `pad_id`."""
    return tokens[:, : int(find_last_token_index(tokens, pad_id).max()) + 1]


def get_text_lengths(tokens: Tensor, config: TextConfig) -> Tensor:
    """Return how many of each text's `tokens` the tower needs [B]. It needs the padding too, unless it is causal."""
    if config.causal and config.pooling == "end":
        return _find_last_indices(tokens, config) + 1
    return torch.full((len(tokens),), tokens.shape[1], device=tokens.device)


def trim_to_longest_text(tokens: Tensor, config: TextConfig) -> Tensor:
    """Remove the trailing columns of `tokens` [B, T] that affect no embedding of a tower with `config`."""
    return tokens[:, : int(get_text_lengths(tokens, config).max())]


def _find_end_indices(tokens: Tensor, config: TextConfig) -> Tensor:
    """Return the index [B] of each text's first end token, where teachers pool. A text can contain one literally."""
    last_indices = _find_last_indices(tokens, config)
    if not config.has_end_token:
        return last_indices
    return (tokens == tokens.gather(1, last_indices[:, None])).int().argmax(1)


def _find_last_indices(tokens: Tensor, config: TextConfig) -> Tensor:
    """Return the index [B] of each text's last token, which is the end token if the tokenizer appends one."""
    return (find_last_token_index(tokens, config.pad_id) + int(config.pad_ends)).clamp(max=tokens.shape[1] - 1)
