"""Parity of every teacher family with its own library, from image files to bank rows. The models are untrained."""

import json
from functools import partial

import huggingface_hub
import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import loopclip
from loopclip import UserError
from loopclip.bank.teachers.base import SkipWeightInitialization
from loopclip.bank.teachers.encoder import TeacherEncoder
from loopclip.bank.teachers.loading import load_bank_teacher, load_teacher
from loopclip.bank.teachers.open_clip_teacher import get_open_clip_config
from loopclip.bank.transforms import preprocess_crops, resize_and_center_crop
from loopclip.runtime.device import create_device_context
from tests.bank import reference_models
from tests.distill import test_export_families as tiny

# Libraries differ in how they round an odd margin, which the second and the fourth size have.
IMAGE_SIZES = [(72, 40), (32, 79), (64, 64), (95, 32), (24, 24), (160, 80)]
TEXTS = ["a", "a dog", "Two RED rings!", "a cross. a ring.", "many words " * 40, "it ends in a shout !"]
PATCH_COUNT = 16
REPOSITORY = "someone/tiny"
NOTICE = "students cannot inherit from it"


def save_open_clip_model(model_directory, vision=None, text=None, **options):
    return tiny.save_open_clip_teacher(
        model_directory, tiny.CLIP_VISION | (vision or {}), tiny.TEXT_CONFIG | (text or {}), **options
    )


def save_single_class_clip(model_directory):
    """Save a model of open_clip's class CLIP, which holds the text tower's modules itself."""
    name = save_open_clip_model(model_directory, kind=open_clip.CLIP, quick_gelu=True)
    config = json.loads((model_directory / "open_clip_config.json").read_text())
    del config["model_cfg"]["custom_text"]
    (model_directory / "open_clip_config.json").write_text(json.dumps(config))
    return name


def save_siglip(model_directory, vision_activation, text_activation):
    name = tiny.save_siglip_teacher(model_directory)
    config = json.loads((model_directory / "open_clip_config.json").read_text())
    config["model_cfg"]["vision_cfg"]["timm_model_kwargs"]["act_layer"] = vision_activation
    config["model_cfg"]["text_cfg"] |= {"act_kwargs": {"approximate": text_activation}, "norm_kwargs": {"eps": 1e-6}}
    (model_directory / "open_clip_config.json").write_text(json.dumps(config))
    return name


def save_timm_model(model_directory, architecture, **changes):
    """Save a timm model in the Hub's layout."""
    arguments = tiny.TIMM_VIT_KWARGS | changes
    model = timm.create_model(
        architecture, pretrained_cfg_overlay={"input_size": (3, 32, 32), "crop_pct": 0.8}, **arguments
    )
    timm.models.save_for_hf(model, model_directory, model_args=arguments, safe_serialization=True)
    return f"timm:{REPOSITORY}"


def save_transformers_backbone(model_directory, kind, **changes):
    model_class = getattr(transformers, kind)
    model_class(
        model_class.config_class(**tiny.TRANSFORMERS_CONFIG | {"image_size": 32, "patch_size": 8} | changes)
    ).save_pretrained(model_directory)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    if "Dinov2" in kind:
        processor = transformers.BitImageProcessor(size={"shortest_edge": 40}, crop_size={"height": 32, "width": 32})
    processor.save_pretrained(model_directory)
    return f"hf:{model_directory}"


CONVERTIBLE_MODELS = {
    "open_clip": save_single_class_clip,
    "open_clip-custom-text": partial(save_open_clip_model, vision={"ls_init_value": 0.5}, text={"ls_init_value": 0.5}),
    "open_clip-mean": partial(save_open_clip_model, vision={"pool_type": "avg"}, preprocess={"resize_mode": "longest"}),
    "clipa": partial(
        save_open_clip_model,
        vision={"pool_type": "avg", "no_ln_pre": True, "final_ln_after_pool": True},
        text={"pool_type": "last", "no_causal_mask": True},
        preprocess={"interpolation": "bilinear", "resize_mode": "squash"},
    ),
    "open_clip-timm": lambda model_directory: tiny.save_open_clip_teacher(model_directory, tiny.REGISTERS),
    "siglip": partial(save_siglip, vision_activation="gelu", text_activation="none"),
    "siglip2": partial(save_siglip, vision_activation="gelu_tanh", text_activation="tanh"),
    "hf-clip": partial(tiny.save_transformers_teacher, family="CLIP"),
    "hf-siglip": partial(tiny.save_transformers_teacher, family="Siglip"),
    "hf-vit": partial(save_transformers_backbone, kind="ViTModel"),
    "hf-vit-classifier": partial(save_transformers_backbone, kind="ViTForImageClassification"),
    "hf-dinov2": partial(save_transformers_backbone, kind="Dinov2Model", image_size=48),  # its positions are resized
    "hf-dinov2-registers": partial(save_transformers_backbone, kind="Dinov2WithRegistersModel", num_register_tokens=4),
    "timm-vit": partial(save_timm_model, architecture="vit_tiny_patch16_224"),
    "timm-vit-mean": partial(save_timm_model, architecture="vit_tiny_patch16_224", global_pool="avg", qkv_bias=False),
    "timm-clip": partial(save_timm_model, architecture="vit_base_patch16_clip_quickgelu_224"),
    "timm-siglip": partial(save_timm_model, architecture="vit_base_patch16_siglip_224"),
    "timm-dinov2": partial(save_timm_model, architecture="vit_small_patch14_dinov2"),
    "timm-dinov2-registers": partial(save_timm_model, architecture="vit_small_patch14_reg4_dinov2"),
}
# The last two have the modules of a supported family, but compute a different function.
UNCONVERTIBLE_MODELS = {
    "eva": partial(save_timm_model, architecture="eva02_tiny_patch14_224"),
    "swiglu": partial(save_transformers_backbone, kind="Dinov2Model", use_swiglu_ffn=True),
    "qk-norm": partial(save_timm_model, architecture="vit_tiny_patch16_224", qk_norm=True),
    "relu": partial(save_transformers_backbone, kind="ViTModel", hidden_act="relu"),
}
FAILURE_REASONS = {
    "eva": "no converter supports its architecture",
    "swiglu": "the converter transformers_vit raised AttributeError: ",
    "qk-norm": "the converter timm_vit has a relative error of",
    "relu": "the converter transformers_vit has a relative error of",
}


@pytest.fixture(scope="module")
def captioned_images(tmp_path_factory):
    """A caption table and its images: smooth synthetic noise in several sizes."""
    directory = tmp_path_factory.mktemp("pictures")
    rng = np.random.default_rng(0)
    images = []
    for index, size in enumerate(IMAGE_SIZES):
        images.append(Image.fromarray(rng.integers(40, 216, (6, 6, 3), np.uint8)).resize(size))
        images[-1].save(directory / f"{index}.png")
    rows = [f"{index}.png,{text}" for index, text in enumerate(TEXTS)]
    (directory / "captions.csv").write_text("\n".join(["image,caption", *rows]))
    return directory / "captions.csv", images


@pytest.fixture
def model_directory(tmp_path, monkeypatch):
    """An empty directory that is also REPOSITORY in a temporary Hugging Face cache, in offline mode."""
    repository_directory = tmp_path / "hub/models--someone--tiny"
    commit = "0" * 40
    (repository_directory / "refs").mkdir(parents=True)
    (repository_directory / "refs/main").write_text(commit)
    (repository_directory / "snapshots" / commit).mkdir(parents=True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    torch.manual_seed(0)
    return repository_directory / "snapshots" / commit


def perturb_weights(model_directory):
    """Add noise to the saved weights. Near-uniform attention and zero biases would hide a conversion error."""
    (path,) = model_directory.glob("*.safetensors")
    weights = load_file(path)
    for name, weight in weights.items():
        is_matrix = weight.ndim > 1 and name.endswith("weight")
        weights[name] = weight + torch.randn_like(weight) * (weight[0].numel() ** -0.5 if is_matrix else 0.3)
    save_file(weights, path, metadata={"format": "pt"})


def compute_reference_outputs(teacher, images):
    library, _, name = teacher.partition(":")
    if library == "timm":
        return reference_models.run_timm(f"hf-hub:{name}", images)
    return (
        reference_models.run_transformers(name, images, TEXTS)
        if library == "hf"
        else reference_models.run_open_clip(teacher, images, TEXTS)
    )


def assert_relative_error_below(actual, expected, tolerance):
    """Compare each vector of `actual` with `expected`, relative to the latter's L2 norm."""
    assert actual.shape == expected.shape
    assert ((torch.as_tensor(actual).float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < tolerance


def build_all_token_bank(teacher, captioned_images, home):
    return loopclip.build_bank(
        teacher=teacher, data=captioned_images[0], tokens="all", device="cpu", precision="fp32", home=home
    )


def assert_bank_matches_reference(bank, expected):
    """The tolerances allow for one gray level of resampling error and for float16."""
    rows = np.arange(len(IMAGE_SIZES))
    assert reference_models.compute_min_cosine(bank.read_features("pooled", rows), expected.images) > 0.9999
    layers = bank.read_features("layers", rows)
    assert_relative_error_below(
        layers[:, :, 0], reference_models.stack_first_tokens(expected.layers, PATCH_COUNT), 0.02
    )
    assert_relative_error_below(layers[:, :, 1:], torch.stack(expected.layers, 1)[:, :, -PATCH_COUNT:], 0.03)


@pytest.mark.parametrize("family", CONVERTIBLE_MODELS)
def test_converted_teacher_matches_its_library(family, model_directory, captioned_images, tmp_path, capsys):
    teacher = CONVERTIBLE_MODELS[family](model_directory)
    images = captioned_images[1]
    perturb_weights(model_directory)
    expected = compute_reference_outputs(teacher, images)
    bank = build_all_token_bank(teacher, captioned_images, tmp_path)
    assert NOTICE not in capsys.readouterr().err
    assert_bank_matches_reference(bank, expected)

    preprocess = bank.teacher.preprocess
    crops = torch.from_numpy(np.stack([resize_and_center_crop(image, preprocess) for image in images]))
    torch.testing.assert_close(preprocess_crops(crops, None, preprocess), expected.pixels, atol=0.04, rtol=0)

    # On the library's own input, the converted towers must be accurate enough to distinguish the GELU variants.
    stored_teacher = load_bank_teacher(bank)
    stored_teacher._load_library_teacher = None  # the towers must come from the weights file alone
    vision, text = stored_teacher.convert_towers()
    assert_relative_error_below(
        torch.stack(vision.forward_intermediates(expected.pixels), 1), torch.stack(expected.layers, 1), 2e-5
    )
    assert_relative_error_below(
        reference_models.l2_normalize(vision(expected.pixels)[0]), reference_models.l2_normalize(expected.images), 2e-5
    )
    assert bank.teacher.has_text == (expected.texts is not None)
    if bank.teacher.has_text:
        assert_relative_error_below(
            reference_models.l2_normalize(text(stored_teacher.tokenizer(TEXTS))[0]), expected.texts, 2e-5
        )
        assert_relative_error_below(bank.read_caption_features(np.arange(len(TEXTS))), expected.texts, 1e-3)
        logits = reference_models.compute_logits(bank.teacher, expected.images, expected.texts)
        torch.testing.assert_close(logits, expected.logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", UNCONVERTIBLE_MODELS)
def test_unconvertible_teacher_runs_in_its_library_after_notice(
    family, model_directory, captioned_images, tmp_path, capsys
):
    teacher = UNCONVERTIBLE_MODELS[family](model_directory)
    perturb_weights(model_directory)
    bank = build_all_token_bank(teacher, captioned_images, tmp_path)
    stderr = capsys.readouterr().err
    assert stderr.index(NOTICE) < stderr.index("Building the bank")
    assert FAILURE_REASONS[family] in stderr
    assert bank.teacher.towers.vision is None
    assert_bank_matches_reference(bank, compute_reference_outputs(teacher, captioned_images[1]))


def test_encoder_uses_only_converted_towers(teacher):
    loaded_teacher = load_teacher(teacher)
    encoder = TeacherEncoder(
        loaded_teacher, loaded_teacher.build_info("tiny", None), create_device_context("cpu", "fp32"), layers=(0, 3)
    )
    loaded_teacher.model = None
    pooled, layers = encoder.encode_images(np.zeros((2, 32, 32, 3), np.uint8), None)
    assert (pooled.shape, layers.shape, encoder.encode_texts(TEXTS).shape) == ((2, 24), (2, 2, 1, 32), (6, 24))


def test_notice_names_only_unconvertible_text_tower(model_directory, captioned_images, tmp_path, capsys):
    tiny.save_letter_tokenizer(model_directory, start=True)
    transformers.RobertaConfig(vocab_size=30, **tiny.TRANSFORMERS_CONFIG).save_pretrained(model_directory)
    text = {
        "hf_model_name": str(model_directory),
        "hf_tokenizer_name": str(model_directory),
        "hf_model_pretrained": False,
    }
    teacher = save_open_clip_model(model_directory, text=text | {"hf_pooler_type": "mean_pooler"}, quick_gelu=True)
    perturb_weights(model_directory)
    bank = build_all_token_bank(teacher, captioned_images, tmp_path)
    stderr = capsys.readouterr().err
    assert "The text tower" in stderr and "The image tower" not in stderr
    assert_relative_error_below(
        bank.read_caption_features(np.arange(len(TEXTS))),
        compute_reference_outputs(teacher, captioned_images[1]).texts,
        1e-3,
    )


@pytest.mark.parametrize(
    ("architecture", "tag", "is_quick"),
    [
        ("roberta-ViT-B-32", "laion2b_s12b_b32k", True),  # its config says so, and its tag does not
        ("ViT-B-16", "openai", True),  # the reverse
        ("ViT-B-16", "laion2b_s34b_b88k", False),
    ],
)
def test_open_clip_config_uses_activation_of_pretrained_weights(architecture, tag, is_quick):
    assert get_open_clip_config(architecture, tag).get("quick_gelu", False) == is_quick


def test_load_teacher_by_hub_name_matches_directory(model_directory):
    expected = load_teacher(tiny.save_transformers_teacher(model_directory, "Siglip")).build_info("tiny", None)
    for name in (f"hf:{REPOSITORY}", str(model_directory)):
        assert load_teacher(name).build_info("tiny", None) == expected


def test_load_teacher_rejects_unsupported_transformers_models(model_directory, tmp_path):
    transformers.BertModel(transformers.BertConfig(vocab_size=30, **tiny.TRANSFORMERS_CONFIG)).save_pretrained(
        tmp_path / "bert"
    )
    with pytest.raises(UserError, match="is a bert model"):
        load_teacher(f"hf:{tmp_path / 'bert'}")
    CONVERTIBLE_MODELS["timm-vit"](model_directory)
    with pytest.raises(UserError, match="timm:NAME"):
        load_teacher(f"hf:{REPOSITORY}")


@pytest.mark.parametrize("key_text", ["auto_map", r"auto\u005fmap"])
def test_load_teacher_rejects_custom_code(model_directory, key_text):
    teacher = CONVERTIBLE_MODELS["hf-vit"](model_directory)
    config = json.loads((model_directory / "config.json").read_text()) | {"auto_map": {"AutoModel": "own.Model"}}
    (model_directory / "config.json").write_text(json.dumps(config).replace("auto_map", key_text))
    with pytest.raises(UserError, match="its own code"):
        load_teacher(teacher)


def test_load_teacher_rejects_deeply_nested_config(model_directory):
    teacher = CONVERTIBLE_MODELS["hf-vit"](model_directory)
    (model_directory / "extra_config.json").write_text("[" * 200_000 + "]" * 200_000)
    with pytest.raises(UserError, match=r"extra_config\.json is nested too deeply"):
        load_teacher(teacher)


def test_skip_weight_initialization_zeroes_memory():
    """torch's truncated normal resamples until every value is in range, which uninitialized memory may never be."""
    with SkipWeightInitialization():
        assert not torch.full((4,), 9.0).normal_().any()
        assert not torch.nn.init.uniform_(torch.nn.Parameter(torch.full((4,), 9.0))).any()
