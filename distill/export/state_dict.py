"""Converting a student's looped weights to the state dicts of a standard transformer, and saving them."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor

from loopclip.distill.export.metadata import ExportMetadata, ExportPrecision, UnsupportedExportError
from loopclip.models.config import TowerConfig
from loopclip.models.towers import Tower
from loopclip.models.transformer import BlockWeights, apply_gates

StateDict = dict[str, Tensor]


def require_both_towers(metadata: ExportMetadata) -> None:
    if len(metadata.towers) < 2:
        raise UnsupportedExportError(metadata, f"it takes both towers, and this export has only {metadata.towers[0]}")


def require_standard_architecture(metadata: ExportMetadata) -> None:
    """Raise unless the export is what open_clip and transformers store: two towers of standard blocks."""
    require_both_towers(metadata)
    if any(config and config.layout.adapted is not None for config in (metadata.shape.vision, metadata.shape.text)):
        raise UnsupportedExportError(metadata, "its retrofitted loop has an adapter, which a plain transformer lacks")


def unroll_blocks(tower: Tower) -> list[BlockWeights]:
    """Return a block for each layer of `tower`, with gates folded in and the MLP zero-padded to the exported width."""
    padding = get_exported_mlp_width(tower.config) - tower.config.mlp_width
    blocks = []
    for weights in tower.stack.get_layer_weights():
        unrolled = weights._replace(
            out_weight=apply_gates(weights.out_weight, weights.attn_gates),
            up_weight=F.pad(weights.up_weight, (0, 0, 0, padding)),
            up_bias=F.pad(weights.up_bias, (0, padding)),
            down_weight=F.pad(apply_gates(weights.down_weight, weights.mlp_gates), (0, padding)),
            attn_gates=None,
            mlp_gates=None,
        )
        blocks.append(unrolled)
    return blocks


def get_exported_mlp_width(config: TowerConfig) -> int:
    """Return the one MLP width that open_clip and transformers use for both the blocks and attention pooling.

    Pruning may narrow the blocks' MLPs, but never the pooling's alone.
    """
    return max(config.mlp_width, config.pool_neurons)


def convert_attention_pool_to_block(tower: Tower) -> BlockWeights:
    """Express the final norm and attention pooling of `tower` as a block whose query is a constant.

    Each head's query reads one channel of its keys, and that channel is the folded query's score.
    """
    pool = tower.attention_pool
    assert pool is not None
    width = tower.config.width
    head_dim = width // tower.config.pool_heads
    query_bias = torch.zeros(width)
    query_bias[::head_dim] = head_dim**0.5
    key_weight = torch.zeros(width, width)
    key_weight[::head_dim] = pool.queries
    return BlockWeights(
        attn_norm_weight=tower.norm.weight,
        attn_norm_bias=tower.norm.bias,
        mlp_norm_weight=pool.norm.weight,
        mlp_norm_bias=pool.norm.bias,
        qkv_weight=torch.cat([torch.zeros(width, width), key_weight, pool.value_weight]),
        qkv_bias=torch.cat([query_bias, torch.zeros(2 * width)]),
        out_weight=pool.out_weight,
        out_bias=pool.out_bias,
        up_weight=pool.up_weight,
        up_bias=pool.up_bias,
        down_weight=pool.down_weight,
        down_bias=pool.down_bias,
    )


def build_blocks_state_dict(blocks: list[BlockWeights], prefix: str, layer_names: tuple[str, ...]) -> StateDict:
    """Name the tensors of `blocks` as `prefix`, the block's index, a layer name and `weight` or `bias`.

    `layer_names` are a library's names for the two norms and the qkv, out, up and down layers, in that order.
    """
    keys = [name + suffix for name in layer_names for suffix in ("weight", "bias")]
    return {
        f"{prefix}{layer_index}.{key}": tensor
        for layer_index, block in enumerate(blocks)
        for key, tensor in zip(keys, block, strict=False)
        if tensor is not None
    }


def add_key_prefix(prefix: str, state_dict: StateDict) -> StateDict:
    return {prefix + name: tensor for name, tensor in state_dict.items()}


def write_json_files(contents: dict[str, Any], directory: Path) -> None:
    """Write each value of `contents` as JSON to the path in `directory` that its key gives."""
    for name, content in contents.items():
        (directory / name).write_text(json.dumps(content, indent=2), encoding="utf-8")


def save_weights(state_dict: StateDict, path: Path, precision: ExportPrecision) -> None:
    """Write `state_dict` as safetensors. With `precision` fp16 only matrices are cast: they are nearly all the size."""
    tensors = {}
    for name, tensor in state_dict.items():
        is_cast = precision == "fp16" and tensor.is_floating_point() and tensor.ndim > 1
        tensors[name] = (tensor.half() if is_cast else tensor.clone()).contiguous()
    path.write_bytes(save(tensors, {"format": "pt"}))
