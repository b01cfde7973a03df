"""The pre-norm transformer block, and the looped stack of blocks that image and text towers run.

Shapes: B is the batch size, T the sequence length and W the width of the residual stream.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopclip.models.config import Activation, TowerConfig

LayerHooks = Mapping[int, Callable[[Tensor], Tensor]]  # by layer index, applied between attention and the MLP
LayerResult = TypeVar("LayerResult")

# The tensors that all loop iterations of a block share.
SHARED_TENSOR_NAMES = ("qkv_weight", "qkv_bias", "out_weight", "up_weight", "up_bias", "down_weight")
MATRIX_NAMES = ("qkv", "out", "up", "down")


class BlockWeights(NamedTuple):
    """The tensors of one layer. Norms are float32, like the residual stream, and the rest has the compute dtype."""

    attn_norm_weight: Tensor
    attn_norm_bias: Tensor
    mlp_norm_weight: Tensor
    mlp_norm_bias: Tensor
    qkv_weight: Tensor
    qkv_bias: Tensor
    out_weight: Tensor
    out_bias: Tensor
    up_weight: Tensor
    up_bias: Tensor
    down_weight: Tensor
    down_bias: Tensor
    attn_gates: Tensor | None = None  # a factor for each attention channel
    mlp_gates: Tensor | None = None  # a factor for each MLP neuron

    @property
    def norms(self) -> list[Tensor]:
        return [self.attn_norm_weight, self.attn_norm_bias, self.mlp_norm_weight, self.mlp_norm_bias]


class BlockConfig(NamedTuple):
    head_dim: int
    activation: Activation
    eps: float
    causal: bool


class SublayerActivations(NamedTuple):
    """What one attention or MLP sublayer computes."""

    normed: Tensor  # [B, T, W]: the input of its first matrix
    hidden: Tensor  # [B, T, channels]: the input of its second matrix, after the gates
    output: Tensor  # [B, T, W]: the residual stream after the sublayer


class LayerActivations(NamedTuple):
    attention: SublayerActivations
    mlp: SublayerActivations


def forward_block(x: Tensor, weights: BlockWeights, config: BlockConfig, pool_index: Tensor | None = None) -> Tensor:
    """Run one layer on `x` [B, T, W].

    Returns [B, T, W], or [B, 1, W] if `pool_index` [B] names the only token to compute.
    """
    x = forward_attention(x, weights, config, pool_index).output
    return forward_mlp(x, weights, config).output


def forward_attention(
    x: Tensor, weights: BlockWeights, config: BlockConfig, pool_index: Tensor | None = None
) -> SublayerActivations:
    """Run the attention sublayer on `x`. With `pool_index` [B], only that token attends and is returned."""
    normed = F.layer_norm(x, x.shape[-1:], weights.attn_norm_weight, weights.attn_norm_bias, config.eps)
    normed = normed.to(weights.qkv_weight.dtype)
    hidden = compute_attention_output(normed, weights.qkv_weight, weights.qkv_bias, config, pool_index)
    hidden = apply_gates(hidden, weights.attn_gates)
    branch = F.linear(hidden, weights.out_weight, weights.out_bias)
    residual = x if pool_index is None else gather_token(x, pool_index)
    return SublayerActivations(normed, hidden, residual + branch)


def forward_mlp(x: Tensor, weights: BlockWeights, config: BlockConfig) -> SublayerActivations:
    """Run the MLP sublayer on `x`."""
    normed = F.layer_norm(x, x.shape[-1:], weights.mlp_norm_weight, weights.mlp_norm_bias, config.eps)
    normed = normed.to(weights.up_weight.dtype)
    hidden = compute_mlp_hidden(normed, weights.up_weight, weights.up_bias, config)
    hidden = apply_gates(hidden, weights.mlp_gates)
    return SublayerActivations(normed, hidden, x + F.linear(hidden, weights.down_weight, weights.down_bias))


def compute_attention_output(
    normed: Tensor, qkv_weight: Tensor, qkv_bias: Tensor, config: BlockConfig, pool_index: Tensor | None = None
) -> Tensor:
    """Compute the concatenated outputs of all heads on `normed`, before the gates and the output projection.

    With `pool_index` [B], only that token has a query.
    """
    attn_mask = None
    if pool_index is None:
        query, key, value = F.linear(normed, qkv_weight, qkv_bias).chunk(3, -1)
    else:
        channel_count = qkv_weight.shape[0] // 3
        query_weight, key_value_weight = qkv_weight.split([channel_count, 2 * channel_count])
        query_bias, key_value_bias = qkv_bias.split([channel_count, 2 * channel_count])
        query = F.linear(gather_token(normed, pool_index), query_weight, query_bias)
        key, value = F.linear(normed, key_value_weight, key_value_bias).chunk(2, -1)
        if config.causal:
            attn_mask = torch.arange(normed.shape[1], device=normed.device) <= pool_index.view(-1, 1, 1, 1)
    query, key, value = (part.unflatten(-1, (-1, config.head_dim)).transpose(1, 2) for part in (query, key, value))
    is_causal = config.causal and pool_index is None
    return compute_attention(query, key, value, attn_mask, is_causal).transpose(1, 2).flatten(2)


def compute_attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, is_causal: bool) -> Tensor:
    """Compute scaled dot-product attention on [B, heads, T, head_dim]. `attn_mask` is True for the keys to use.

    On a CPU, explicit matmuls are faster than the fused kernel, except in fp32 inference.
    """
    if query.device.type != "cpu" or (query.dtype == torch.float32 and not query.requires_grad):
        return F.scaled_dot_product_attention(query, key, value, attn_mask=attn_mask, is_causal=is_causal)
    scores = (query.contiguous() * query.shape[-1] ** -0.5) @ key.contiguous().transpose(-1, -2)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    return scores.softmax(-1) @ value.contiguous()


def compute_mlp_hidden(normed: Tensor, up_weight: Tensor, up_bias: Tensor, config: BlockConfig) -> Tensor:
    """Compute the activations of all MLP neurons on `normed`, before the gates."""
    return apply_activation(F.linear(normed, up_weight, up_bias), config.activation)


def apply_activation(x: Tensor, activation: Activation) -> Tensor:
    if activation == "quick_gelu":
        return x * torch.sigmoid(1.702 * x)
    return F.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def apply_gates(hidden: Tensor, gates: Tensor | None) -> Tensor:
    return hidden if gates is None else hidden * gates


def gather_token(x: Tensor, token_index: Tensor) -> Tensor:
    """Select the token at `token_index` [B] from each sequence of `x` [B, T, W]. Returns [B, 1, W]."""
    return gather_tokens(x, token_index[:, None])


def gather_tokens(x: Tensor, token_indices: Tensor) -> Tensor:
    """Select the tokens at `token_indices` [B, K] from each sequence of `x` [B, T, W]. Returns [B, K, W]."""
    # Not `gather`, whose deterministic backward pass on CUDA sorts an index for each channel.
    return x[torch.arange(x.shape[0], device=x.device)[:, None], token_indices]


def create_normal_parameter(generator: torch.Generator | None, std: float, *size: int) -> nn.Parameter:
    """Create a parameter drawn from N(0, `std`²). With no `generator` it is uninitialized, for a checkpoint to fill."""
    values = torch.empty(size)
    return nn.Parameter(values if generator is None else values.normal_(0, std, generator=generator))


class LowRankDelta(nn.Module):
    """The term `left @ right` that one loop iteration adds to a shared matrix. It is initialized to zero."""

    def __init__(self, matrix: Tensor, rank: int, generator: torch.Generator | None) -> None:
        super().__init__()
        output_size, input_size = matrix.shape
        self.left = nn.Parameter(torch.zeros(output_size, rank))
        self.right = create_normal_parameter(generator, input_size**-0.5, rank, input_size)

    def forward(self, matrix: Tensor) -> Tensor:
        return torch.addmm(matrix, self.left, self.right)


class IterationDeltas(nn.Module):
    """What one loop iteration adds to each of a block's shared tensors."""

    def __init__(self, block: "Block", rank: int, generator: torch.Generator | None) -> None:
        super().__init__()
        self.qkv = LowRankDelta(block.qkv_weight, rank, generator)
        self.out = LowRankDelta(block.out_weight, rank, generator)
        self.up = LowRankDelta(block.up_weight, rank, generator)
        self.down = LowRankDelta(block.down_weight, rank, generator)
        self.qkv_bias = nn.Parameter(torch.zeros(block.qkv_bias.shape))
        self.up_bias = nn.Parameter(torch.zeros(block.up_bias.shape))

    def forward(self, block: "Block") -> dict[str, Tensor]:
        """Return this iteration's value of each tensor in `SHARED_TENSOR_NAMES`."""
        matrices = {f"{name}_weight": getattr(self, name)(getattr(block, f"{name}_weight")) for name in MATRIX_NAMES}
        return matrices | {"qkv_bias": block.qkv_bias + self.qkv_bias, "up_bias": block.up_bias + self.up_bias}


class Block(nn.Module):
    """The parameters of one block.

    All loop iterations share its matrices. Each of `iteration_count` has norms, output biases, and gates or deltas.
    """

    def __init__(self, config: TowerConfig, iteration_count: int, generator: torch.Generator | None) -> None:
        super().__init__()
        width = config.width
        mlp_width = config.mlp_width
        residual_std = (2 * config.layout.depth * width) ** -0.5
        self.qkv_weight = create_normal_parameter(generator, width**-0.5, 3 * width, width)
        self.out_weight = create_normal_parameter(generator, residual_std, width, width)
        self.up_weight = create_normal_parameter(generator, (2 * width) ** -0.5, mlp_width, width)
        self.down_weight = create_normal_parameter(generator, residual_std, width, mlp_width)
        self.qkv_bias = nn.Parameter(torch.zeros(3 * width))
        self.up_bias = nn.Parameter(torch.zeros(mlp_width))
        # [iterations, 4, W]: the weight and bias of the attention norm, then of the MLP norm
        self.norms = nn.Parameter(torch.tensor([1.0, 0, 1, 0])[:, None].expand(iteration_count, 4, width).contiguous())
        self.output_biases = nn.Parameter(torch.zeros(iteration_count, 2, width))
        has_gates = iteration_count > 1 and not config.delta_rank
        # [iterations, W + mlp_width]: a factor for each attention channel, then for each neuron
        self.gates = nn.Parameter(torch.ones(iteration_count, width + mlp_width)) if has_gates else None
        delta_count = iteration_count if iteration_count > 1 and config.delta_rank else 0
        self.deltas: Any = nn.ModuleList(
            IterationDeltas(self, config.delta_rank, generator) for _ in range(delta_count)
        )
        self._merge_cache: tuple[object, list[dict[str, Tensor]]] | None = None

    def _merge_deltas(self, dtype: torch.dtype) -> list[dict[str, Tensor]]:
        """Return each iteration's shared tensors with its deltas added, in `dtype`.

        A merge costs as much as one image's forward pass, so inference caches it until a weight changes.
        """
        cache_key = None
        is_inference_call = not (self.training or torch.is_grad_enabled() or torch.compiler.is_compiling())
        # Parameters created in inference mode have no version counter, so a change to them would go unnoticed.
        if is_inference_call and not any(weight.is_inference() for weight in self.parameters()):
            cache_key = (dtype, [(weight.data_ptr(), weight._version) for weight in self.parameters()])
        if cache_key and self._merge_cache and self._merge_cache[0] == cache_key:
            return self._merge_cache[1]
        merged = [{name: tensor.to(dtype) for name, tensor in deltas(self).items()} for deltas in self.deltas]
        self._merge_cache = (cache_key, merged) if cache_key else None
        return merged

    def get_iteration_weights(self, dtype: torch.dtype) -> list[BlockWeights]:
        """Return the weights of each loop iteration that has its own. Shared tensors are cast to `dtype` once."""
        width = self.norms.shape[-1]
        if self.deltas:
            shared = self._merge_deltas(dtype)
        else:
            shared = [{name: getattr(self, name).to(dtype) for name in SHARED_TENSOR_NAMES}] * len(self.norms)
        # One `unbind` of each parameter, since the backward pass of every indexing fills a tensor of its size.
        norms = self.norms.flatten(0, 1).unbind()
        output_biases = self.output_biases.to(dtype).flatten(0, 1).unbind()
        gates = None if self.gates is None else self.gates.to(dtype).unbind()
        iteration_weights = []
        for index, tensors in enumerate(shared):
            unshared: dict[str, Any] = dict(zip(BlockWeights._fields[:4], norms[4 * index :], strict=False))
            unshared["out_bias"], unshared["down_bias"] = output_biases[2 * index : 2 * index + 2]
            if gates is not None:
                unshared["attn_gates"], unshared["mlp_gates"] = gates[index].split([width, len(self.up_bias)])
            iteration_weights.append(BlockWeights(**tensors, **unshared))
        return iteration_weights

    @torch.no_grad()
    def load_weights(self, weights: BlockWeights) -> None:
        """Copy `weights` into every loop iteration."""
        for name in SHARED_TENSOR_NAMES:
            getattr(self, name).copy_(getattr(weights, name))
        self.norms[:] = torch.stack(weights.norms)
        self.output_biases[:] = torch.stack([weights.out_bias, weights.down_bias])


class LoopedTransformer(nn.Module):
    """A stack of blocks that run in the order of a `LoopSchedule`."""

    def __init__(self, config: TowerConfig, generator: torch.Generator | None) -> None:
        super().__init__()
        self.schedule = config.layout  # evaluation may set another loop count than training used
        self.block_config = BlockConfig(config.width // config.heads, config.activation, config.eps, config.causal)
        self.dtype = torch.float32  # of the matmuls; parameters and the residual stream stay float32
        self.forward_block = forward_block  # the trainer substitutes a compiled version
        self.blocks: Any = nn.ModuleList(
            Block(config, iteration_count if config.per_loop else 1, generator)
            for iteration_count in config.layout.iterations_per_block
        )
        # Merges the input of a retrofit's core into each loop iteration. It is initialized to ignore that input.
        has_adapter = config.layout.adapted is not None
        self.adapter = nn.Parameter(torch.eye(config.width, 2 * config.width)) if has_adapter else None

    def get_layer_weights(self, dtype: torch.dtype | None = None) -> list[BlockWeights]:
        """Return each layer's weights, in `dtype` or the compute dtype.

        Loop iterations beyond those that have parameters repeat the last.
        """
        by_block = [block.get_iteration_weights(dtype or self.dtype) for block in self.blocks]
        return [
            by_block[block_index][min(iteration_index, len(by_block[block_index]) - 1)]
            for block_index, iteration_index in self.schedule.get_execution_order()
        ]

    def iterate_layer_outputs(
        self, x: Tensor, pool_index: Tensor | None, hooks: LayerHooks | None = None
    ) -> Iterator[Tensor]:
        """Run the stack on `x` [B, T, W], and yield the residual stream after each layer.

        With `pool_index` [B], the last layer computes only that token.
        """
        config = self.block_config
        last_layer_index = self.schedule.depth - 1

        def forward_layer(x: Tensor, weights: BlockWeights, layer_index: int) -> tuple[Tensor, Tensor]:
            if hooks and layer_index in hooks:
                x = hooks[layer_index](forward_attention(x, weights, config).output)
                x = forward_mlp(x, weights, config).output
            elif layer_index < last_layer_index or pool_index is None:
                x = self.forward_block(x, weights, config)
            else:
                x = forward_block(x, weights, config, pool_index)
            return x, x

        return self._iterate_layers(x, forward_layer)

    def iterate_layer_activations(self, x: Tensor) -> Iterator[LayerActivations]:
        """Run the stack on `x` [B, T, W], and yield each layer's intermediate tensors, for calibration."""

        def forward_layer(x: Tensor, weights: BlockWeights, layer_index: int) -> tuple[Tensor, LayerActivations]:
            attention = forward_attention(x, weights, self.block_config)
            mlp = forward_mlp(attention.output, weights, self.block_config)
            return mlp.output, LayerActivations(attention, mlp)

        return self._iterate_layers(x, forward_layer)

    def _iterate_layers(
        self, x: Tensor, forward_layer: Callable[[Tensor, BlockWeights, int], tuple[Tensor, LayerResult]]
    ) -> Iterator[LayerResult]:
        """Traverse the layers lazily. `forward_layer` returns the new residual stream and the value to yield."""
        layer_weights = self.get_layer_weights()
        adapter_indices = self.schedule.get_adapter_layer_indices()
        adapter = None if self.adapter is None else self.adapter.to(self.dtype)
        for layer_index, weights in enumerate(layer_weights):
            if adapter is not None and layer_index in adapter_indices:
                if layer_index == adapter_indices.start:
                    core_input = x
                x = F.linear(torch.cat([x, core_input], -1).to(self.dtype), adapter).float()
            x, result = forward_layer(x, weights, layer_index)
            yield result
