"""`vit-minilm`: a real pretrained teacher for machines that cannot download CLIP weights.

The image tower is open_clip's ViT-B/16 holding the weights of google/vit-base-patch16-224; the text tower
is all-MiniLM-L6-v2. An orthogonal Procrustes map joins them: it aligns each ImageNet classifier row
with the embedding of that class's name. No images are used.
"""

import json
import shutil
from pathlib import Path

import open_clip
import torch
import torch.nn.functional as F
from filelock import FileLock
from huggingface_hub import cached_assets_path, hf_hub_download
from safetensors.torch import load_file, save_file

from loopclip.runtime.console import log_info

IMAGE_MODEL = "google/vit-base-patch16-224"
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOKENIZER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt")
PROMPTS = ("{}", "a photo of a {}.", "a picture of the {}.")

CONFIG: dict[str, dict] = {
    "model_cfg": {
        "embed_dim": 384,
        "custom_text": True,
        "vision_cfg": {
            "image_size": 224,
            "layers": 12,
            "width": 768,
            "patch_size": 16,
            "no_ln_pre": True,
            "norm_kwargs": {"eps": 1e-12},
        },
        "text_cfg": {
            "hf_model_name": TEXT_MODEL,
            "hf_tokenizer_name": TEXT_MODEL,
            "hf_pooler_type": "mean_pooler",
            "hf_proj_type": "linear",
            "context_length": 77,
        },
    },
    "preprocess_cfg": {
        "mean": [0.5] * 3,
        "std": [0.5] * 3,
        "interpolation": "bicubic",
        "resize_mode": "shortest",
    },
}


def convert_vit_state_dict(source: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Convert the transformers ViT state dict `source` to open_clip's keys. The projection is not included."""
    positions = source["vit.embeddings.position_embeddings"][0].clone()
    # open_clip's patch convolution has no bias, so the patch positions carry it.
    positions[1:] += source["vit.embeddings.patch_embeddings.projection.bias"]
    state_dict = {
        "class_embedding": source["vit.embeddings.cls_token"][0, 0],
        "positional_embedding": positions,
        "conv1.weight": source["vit.embeddings.patch_embeddings.projection.weight"],
    }
    module_names = {
        "ln_1": "layernorm_before",
        "ln_2": "layernorm_after",
        "attn.out_proj": "attention.output.dense",
        "mlp.c_fc": "intermediate.dense",
        "mlp.c_proj": "output.dense",
    }
    for kind in ("weight", "bias"):
        state_dict[f"ln_post.{kind}"] = source[f"vit.layernorm.{kind}"]
        for layer in range(12):
            source_prefix = f"vit.encoder.layer.{layer}"
            target_prefix = f"transformer.resblocks.{layer}"
            qkv = [
                source[f"{source_prefix}.attention.attention.{projection}.{kind}"]
                for projection in ("query", "key", "value")
            ]
            state_dict[f"{target_prefix}.attn.in_proj_{kind}"] = torch.cat(qkv)
            for target_name, source_name in module_names.items():
                state_dict[f"{target_prefix}.{target_name}.{kind}"] = source[f"{source_prefix}.{source_name}.{kind}"]
    return state_dict


@torch.no_grad()
def _assemble_model(output_directory: Path) -> None:
    """Download both pretrained models, align them, and write an open_clip model to `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "open_clip_config.json").write_text(json.dumps(CONFIG, indent=2))
    for name in TOKENIZER_FILES:
        shutil.copyfile(hf_hub_download(TEXT_MODEL, name), output_directory / name)
    config = {key: value for key, value in CONFIG["model_cfg"].items() if key != "custom_text"}
    model = open_clip.CustomTextCLIP(**config).eval()
    tokenize = open_clip.get_tokenizer(f"local-dir:{output_directory}")

    model.text.proj.weight.copy_(torch.eye(384))
    class_embeddings = torch.zeros(len(open_clip.IMAGENET_CLASSNAMES), 384)
    for prompt in PROMPTS:
        tokens = tokenize([prompt.format(name) for name in open_clip.IMAGENET_CLASSNAMES])
        class_embeddings += model.encode_text(tokens[:, :24], normalize=True)
    class_embeddings = F.normalize(class_embeddings, dim=1)
    # Both towers drop the direction that all prompts share.
    mean_direction = F.normalize(class_embeddings.mean(0), dim=0)
    model.text.proj.weight.sub_(torch.outer(mean_direction, mean_direction))
    class_embeddings = class_embeddings @ model.text.proj.weight.T

    source = load_file(hf_hub_download(IMAGE_MODEL, "model.safetensors"))
    classifier_rows = source["classifier.weight"] - source["classifier.weight"].mean(0)
    left, _, right = torch.linalg.svd(classifier_rows.T @ class_embeddings, full_matrices=False)
    # The last singular pair belongs to the dropped direction and is arbitrary.
    projection = left[:, :-1] @ right[:-1]
    model.visual.load_state_dict(convert_vit_state_dict(source) | {"proj": projection})
    model.logit_scale.fill_(torch.tensor(30.0).log())
    save_file(
        {key: value.contiguous() for key, value in model.state_dict().items()},
        output_directory / "open_clip_model.safetensors",
    )


def get_vit_minilm_directory() -> Path:
    """Return the teacher's open_clip directory in the Hugging Face cache, assembling it on first use."""
    directory = cached_assets_path("loopclip") / "vit-minilm"
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            log_info(f"Assembling vit-minilm from {IMAGE_MODEL} and {TEXT_MODEL}.")
            _assemble_model(directory.with_suffix(".partial"))
            directory.with_suffix(".partial").rename(directory)
    return directory
