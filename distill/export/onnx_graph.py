"""Building a tower's ONNX graph from standard operators, node by node.

`torch.onnx.export` is not used for these towers, because int8 needs a graph that differs from their `forward`.
Dynamic quantization has one activation scale for all tokens, so `add_mlp` rescales each token around the down
projection. Without that, one outlier token, as in SigLIP's text tower, takes the cosine with the fp32 model from
over 0.999 to below 0.1 (`test_int8_rescales_outlier_token`). Tracing is also slow: about 17 s for 12 layers,
against 0.02 s.

Each weight is the constant second input of a MatMul, as quantizers and onnxruntime's fusions expect.
`quant_pre_process` cannot infer the shape of a ReduceMax or a ReduceL2 over chosen axes, so fp32 graphs have none.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from loopclip.models.towers import TextTower, Tower, VisionTower
from loopclip.models.transformer import BlockWeights, apply_gates

OPSET = 20
MASK_VALUE = -1e4  # added to the attention score of a masked token; finite in fp16 too
STEM_WEIGHT_NAME = "patches"


def build_vision_graph(tower: VisionTower, for_int8: bool = False) -> onnx.ModelProto:
    """Build the graph from `images` [B, 3, S, S] in [0, 1] to L2-normalized `embeddings`.

    `for_int8` adds the per-token rescaling that dynamic quantization needs.
    """
    config = tower.config
    preprocess = config.preprocess
    grid_size = config.patches_per_side
    patch_size = config.patch_size
    graph = _TowerGraphBuilder(tower, "images", np.float32, [3, preprocess.size, preprocess.size], for_int8)
    x = "images"
    if grid_size * patch_size != preprocess.size:
        x = graph.add_node("Slice", x, [0, 0], [grid_size * patch_size] * 2, [2, 3])
    x = graph.add_node("Reshape", x, [0, 3, grid_size, patch_size, grid_size, patch_size])
    x = graph.add_node("Transpose", x, perm=[0, 2, 4, 1, 3, 5])
    x = graph.add_node("Reshape", x, [0, grid_size**2, 3 * patch_size**2])
    # Pixel normalization is folded into the kernel and the position embeddings.
    mean, std = torch.tensor([preprocess.mean, preprocess.std])[:, :, None, None]
    kernel = tower.kernel / std
    x = graph.add_linear(x, STEM_WEIGHT_NAME, kernel.flatten(1))
    token_biases = tower.positions[config.prefix :] - (kernel * mean).sum((1, 2, 3))
    if tower.class_token is not None:
        x = graph.add_node("Pad", x, [0, config.prefix, 0, 0, 0, 0])
        prefix_tokens = tower.positions[: config.prefix] + tower.class_token.view(config.prefix, -1)
        token_biases = torch.cat([prefix_tokens, token_biases])
    x = graph.add_node("Add", x, token_biases)
    if isinstance(tower.pre_norm, nn.LayerNorm):
        x = graph.add_norm_module(x, tower.pre_norm)
    return graph.finish_tower(x)


def build_text_graph(tower: TextTower, for_int8: bool = False) -> onnx.ModelProto:
    """Build the graph from `tokens` [B, T], padded to the full context length, to L2-normalized `embeddings`.

    `for_int8` adds the per-token rescaling that dynamic quantization needs.
    """
    config = tower.config
    graph = _TowerGraphBuilder(tower, "tokens", np.int64, [config.tokens], for_int8)
    add_node = graph.add_node
    x = add_node("Add", add_node("Gather", graph.add_constant("words", tower.words), "tokens"), tower.positions)
    if config.causal or config.pooling == "end":  # onnxruntime warns of an unused constant
        positions = graph.add_constant("token_indices", np.arange(config.tokens))
    if config.pooling == "end":
        is_padding = add_node("Equal", "tokens", config.pad_id)
        unpadded_positions = add_node("Where", is_padding, 0.0, np.arange(config.tokens, dtype=float))
        last_indices = add_node("ArgMax", unpadded_positions, axis=1)
        end_indices = add_node("Min", add_node("Add", last_indices, int(config.pad_ends)), config.tokens - 1)  # [B, 1]
        if config.has_end_token:  # a text that also contains it literally is pooled at the first one
            is_end = add_node("Equal", "tokens", add_node("GatherElements", "tokens", end_indices, axis=1))
            end_indices = add_node("ArgMax", add_node("Where", is_end, 1.0, 0.0), axis=1)
        if config.causal:  # no token after the longest text affects any embedding
            length = add_node("Add", add_node("ReduceMax", end_indices, keepdims=0), [1])
            x = add_node("Slice", x, [0], length, [1])
            positions = add_node("Range", 0, add_node("Gather", add_node("Shape", x), 1), 1)
        end_indices = add_node("Unsqueeze", end_indices, [1])
        graph.end_one_hot = add_node("Where", add_node("Equal", positions, end_indices), 1.0, 0.0)
        if config.causal:
            is_after_end = add_node("Greater", positions, end_indices)
            graph.pooled_attn_mask = add_node("Unsqueeze", add_node("Where", is_after_end, MASK_VALUE, 0.0), [1])
    if config.causal:
        is_future = add_node("Greater", positions, add_node("Unsqueeze", positions, [1]))
        graph.attn_mask = add_node("Where", is_future, MASK_VALUE, 0.0)
        if config.pooling == "first":
            graph.pooled_attn_mask = add_node("Gather", graph.attn_mask, [0])
    return graph.finish_tower(x)


class GraphBuilder:
    """Builds a graph with one input and one output. Each `add_` method returns the name of its result."""

    def __init__(self, input_name: str, dtype: type, input_shape: Sequence[int | str], name_prefix: str = "") -> None:
        self.name_prefix = name_prefix  # keeps the node names distinct from those of another graph
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        inputs = [helper.make_tensor_value_info(input_name, element_type, ["batch", *input_shape])]
        self.model = helper.make_model_gen_version(
            helper.make_graph([], "tower", inputs, []),
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="loopclip",
        )
        self._constant_names: set[str] = set()

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Append an `op_type` node. Each of `inputs` is a value's name, or a tensor or number to add as a constant."""
        name = f"{self.name_prefix}{op_type}_{len(self.model.graph.node)}"
        input_names = [
            value if isinstance(value, str) else self.add_constant(f"{name}.{index}", value)
            for index, value in enumerate(inputs)
        ]
        self.model.graph.node.append(helper.make_node(op_type, input_names, [f"{name}.out"], name, **attributes))
        return f"{name}.out"

    def add_constant(self, name: str, value: Any) -> str:
        """Add `value` as an initializer. A repeated `name` keeps its first value, so loop iterations share weights."""
        if name not in self._constant_names:
            array = value.detach().numpy() if isinstance(value, Tensor) else np.asarray(value)
            array = array.astype(np.float32 if array.dtype.kind == "f" else array.dtype)
            self.model.graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))
            self._constant_names.add(name)
        return name

    def finish_model(self, output_name: str, output_size: int) -> onnx.ModelProto:
        """Return the model, with the last node's result [B, `output_size`] as `output_name`."""
        self.model.graph.node[-1].output[0] = output_name
        output = helper.make_tensor_value_info(output_name, onnx.TensorProto.FLOAT, ["batch", output_size])
        self.model.graph.output.append(output)
        return self.model


class _TowerGraphBuilder(GraphBuilder):
    """Adds the layers that image and text towers have in common."""

    def __init__(self, tower: Tower, input_name: str, dtype: type, input_shape: list[int], for_int8: bool) -> None:
        super().__init__(input_name, dtype, input_shape)
        self.tower = tower
        self.config = tower.config
        self.for_int8 = for_int8
        self.attn_mask: str | None = None  # added to the attention scores
        self.pooled_attn_mask: str | None = None  # its row for the pooled token
        self.end_one_hot: str | None = None  # [B, 1, T]: 1 at each text's end token

    def finish_tower(self, x: str) -> onnx.ModelProto:
        """Add the blocks, the pooling and the head after the stem's output `x`, and return the model."""
        tower = self.tower
        schedule = self.config.layout
        adapter_layer_indices = schedule.get_adapter_layer_indices()
        layers = zip(schedule.get_execution_order(), tower.stack.get_layer_weights(), strict=True)
        for layer_index, ((block_index, _), weights) in enumerate(layers):
            if layer_index == adapter_layer_indices.start:
                core_input = x
            if tower.stack.adapter is not None and layer_index in adapter_layer_indices:
                x = self.add_linear(self.add_node("Concat", x, core_input, axis=-1), "adapter", tower.stack.adapter)
            pooled_token_only = self.config.pools_one_token and layer_index == schedule.depth - 1
            x = self.add_attention(x, f"block{block_index}", weights, pooled_token_only)
            x = self.add_mlp(x, f"block{block_index}", weights)
        x = self.add_linear(self.add_pooling(x), "head", tower.head.T, tower.head_bias)
        if self.config.head_tanh:
            x = self.add_node("Tanh", x)
        self.add_node("LpNormalization", self.add_node("Flatten", x))
        return self.finish_model("embeddings", tower.head.shape[1])

    def add_attention(self, x: str, name: str, weights: BlockWeights, pooled_token_only: bool) -> str:
        """Add the attention sublayer of the block `name`. With `pooled_token_only` its result is [B, 1, W]."""
        head_count = self.config.heads
        head_dim = self.config.width // head_count
        scale = head_dim**-0.5
        query_weight, key_weight, value_weight = weights.qkv_weight.chunk(3)
        query_bias, _, value_bias = weights.qkv_bias.chunk(3)
        normed = self.add_layer_norm(x, weights.attn_norm_weight, weights.attn_norm_bias)
        query_input = normed
        if pooled_token_only:
            x = self.add_token_gather(x)
            query_input = self.add_token_gather(normed)
        # A softmax ignores the key bias, and its weights sum to one, so the value bias moves to the output.
        projections = (
            self.add_linear(query_input, f"{name}.query", query_weight * scale, query_bias * scale),
            self.add_linear(normed, f"{name}.key", key_weight),
            self.add_linear(normed, f"{name}.value", value_weight),
        )
        out_bias = weights.out_bias + weights.out_weight @ apply_gates(value_bias, weights.attn_gates)
        query, key, value = (
            self.add_node("Transpose", self.add_node("Reshape", part, [0, 0, head_count, head_dim]), perm=[0, 2, 1, 3])
            for part in projections
        )
        scores = self.add_node("MatMul", query, self.add_node("Transpose", key, perm=[0, 1, 3, 2]))
        attn_mask = self.pooled_attn_mask if pooled_token_only else self.attn_mask
        if attn_mask:
            scores = self.add_node("Add", scores, attn_mask)
        output = self.add_node("MatMul", self.add_node("Softmax", scores), value)
        output = self.add_node("Transpose", output, perm=[0, 2, 1, 3])
        output = self.add_gates(self.add_node("Reshape", output, [0, 0, self.config.width]), weights.attn_gates)
        return self.add_node("Add", x, self.add_linear(output, f"{name}.out", weights.out_weight, out_bias))

    def add_mlp(self, x: str, name: str, weights: BlockWeights) -> str:
        """Add the MLP sublayer of the block `name`."""
        normed = self.add_layer_norm(x, weights.mlp_norm_weight, weights.mlp_norm_bias)
        hidden = self.add_activation(self.add_linear(normed, f"{name}.up", weights.up_weight, weights.up_bias))
        # A few tokens have activations 100 times the others', which a shared int8 scale would round to zero.
        token_scales = None
        if self.for_int8:
            token_scales = self.add_node("Max", self.add_node("ReduceMax", hidden, [2]), 1.0)  # [B, T, 1]
            hidden = self.add_node("Mul", hidden, self.add_node("Reciprocal", token_scales))
        output = self.add_linear(self.add_gates(hidden, weights.mlp_gates), f"{name}.down", weights.down_weight)
        if token_scales:
            output = self.add_node("Mul", output, token_scales)
        return self.add_node("Add", x, self.add_node("Add", output, weights.down_bias))

    def add_token_gather(self, x: str) -> str:
        """Select the pooled token: [B, T, W] -> [B, 1, W]."""
        if self.end_one_hot:
            return self.add_node("MatMul", self.end_one_hot, x)
        pool_index = 0 if self.config.pooling == "first" else len(self.tower.positions) - 1
        return self.add_node("Gather", x, [pool_index], axis=1)

    def add_pooling(self, x: str) -> str:
        """Add the final norm and the pooling, whose result is [B, 1, W]."""
        tower = self.tower
        if self.config.pools_one_token:
            return self.add_norm_module(x, tower.norm)
        if tower.num_prefix_tokens:
            x = self.add_node("Slice", x, [tower.num_prefix_tokens], [len(tower.positions)], [1])
        if self.config.pooling == "mean_then_norm":
            return self.add_norm_module(self.add_node("ReduceMean", x, [1]), tower.norm)
        x = self.add_norm_module(x, tower.norm)
        return self.add_attention_pool(x) if tower.attention_pool else self.add_node("ReduceMean", x, [1])

    def add_attention_pool(self, tokens: str) -> str:
        pool = self.tower.attention_pool
        assert pool is not None
        scores = self.add_node("Transpose", self.add_linear(tokens, "pool.queries", pool.queries), perm=[0, 2, 1])
        means = self.add_node("MatMul", self.add_node("Softmax", scores), tokens)
        means = self.add_node("Unsqueeze", means, [3])  # [B, heads, W, 1]
        # The quantizer mishandles a batch of matrices, but skips a constant that is a MatMul's first input.
        values = self.add_node("MatMul", pool.value_weight.unflatten(0, (self.config.pool_heads, -1)), means)
        values = self.add_node("Reshape", values, [0, 1, self.config.width])
        x = self.add_linear(values, "pool.out", pool.out_weight, pool.out_bias)
        hidden = self.add_linear(self.add_norm_module(x, pool.norm), "pool.up", pool.up_weight, pool.up_bias)
        output = self.add_linear(self.add_activation(hidden), "pool.down", pool.down_weight, pool.down_bias)
        return self.add_node("Add", x, output)

    def add_linear(self, x: str, weight_name: str, weight: Tensor, bias: Tensor | None = None) -> str:
        product = self.add_node("MatMul", x, self.add_constant(weight_name, weight.T))
        return product if bias is None else self.add_node("Add", product, bias)

    def add_activation(self, x: str) -> str:
        if self.config.activation == "quick_gelu":
            return self.add_node("Mul", x, self.add_node("Sigmoid", self.add_node("Mul", x, 1.702)))
        return self.add_node("Gelu", x, approximate="tanh" if self.config.activation == "gelu_tanh" else "none")

    def add_gates(self, x: str, gates: Tensor | None) -> str:
        """Multiply by a looped block's `gates`. Folding them in would copy its matrices for each iteration."""
        return x if gates is None else self.add_node("Mul", x, gates)

    def add_norm_module(self, x: str, norm: nn.LayerNorm) -> str:
        return self.add_layer_norm(x, norm.weight, norm.bias)

    def add_layer_norm(self, x: str, weight: Tensor, bias: Tensor) -> str:
        return self.add_node("LayerNormalization", x, weight, bias, epsilon=self.config.eps)
