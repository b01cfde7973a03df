"""Teachers loaded by transformers: CLIP, SigLIP and image-only backbones, with any PEFT adapter merged in."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from open_clip.tokenizer import HFTokenizer
from PIL import Image
from torch import Tensor

from loopclip.bank.teachers.base import Teacher
from loopclip.bank.teachers.hub import VOCABULARY_FILES
from loopclip.bank.teachers.tokenizer import TEXT_CLEANINGS, load_directory_tokenizer, write_tokenizer_config
from loopclip.bank.teachers.transformers_files import PROCESSOR_FILES, ModelFiles
from loopclip.models.config import PreprocessConfig
from loopclip.runtime.errors import UserError, import_extra

# The model types that have a text tower.
PROCESSOR_CLASSES = {"clip": "CLIPProcessor", "siglip": "SiglipProcessor"}


class TransformersTeacher(Teacher):
    """The transformers model in `files`. `name` is for messages.

    A backbone's embedding is its projection, else its pooled output, or CLS if the checkpoint has no trained pooler. A
    bank's copy (`is_stored`) keeps the text cleaning that its config records.
    """

    library = "hf"

    def __init__(self, name: str, files: ModelFiles, is_stored: bool = False) -> None:
        self.model = _load_model(name, files.model_directory)
        if files.adapter_directory:
            self.model = merge_adapter(self.model, files.adapter_directory)
        self.model.eval().requires_grad_(False)
        self.image_tower = getattr(self.model, "vision_model", self.model)
        if self.model.config.model_type in PROCESSOR_CLASSES:
            if is_stored:
                self.tokenizer = load_directory_tokenizer(files.model_directory)
            else:
                self.tokenizer = _load_tokenizer(name, files, self.model.config)
        self.processor = transformers.AutoImageProcessor.from_pretrained(
            files.find_directory(PROCESSOR_FILES) or files.model_directory, trust_remote_code=False
        )
        self.transform = self._preprocess_image

        config = self.processor.to_dict()
        size = self._preprocess_image(Image.new("RGB", (64, 48))).shape[-1]
        shortest_edge = config["size"].get("shortest_edge")
        resize = shortest_edge or config["size"]["height"]
        if config.get("crop_pct"):  # ConvNeXt's processor crops below 384 px and squashes from there on
            resize, shortest_edge = (int(size / config["crop_pct"]), True) if size < 384 else (size, False)
        is_normalized = config.get("do_normalize")
        self.preprocess = PreprocessConfig(
            size=size,
            resize=resize,
            resize_mode="shortest" if shortest_edge else "squash",
            interpolation="bilinear" if config["resample"] == Image.Resampling.BILINEAR else "bicubic",
            mean=config["image_mean"] if is_normalized else (0, 0, 0),
            std=config["image_std"] if is_normalized else (1, 1, 1),
            rounds_down=bool(shortest_edge) or resize != size,
        )

    def _preprocess_image(self, image: Image.Image) -> Tensor:
        return self.processor(image, return_tensors="pt")["pixel_values"][0]

    def encode_image(self, images: Tensor) -> Tensor:
        output = self.model.get_image_features(images) if self.tokenizer else self.model(pixel_values=images)
        pooled = output.get("image_embeds", output.get("pooler_output"))
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)

    def encode_text(self, tokens: Tensor) -> Tensor:
        return self.model.get_text_features(tokens).pooler_output

    def encode_reference_texts(self, texts: Sequence[str], device: torch.device) -> Tensor:
        processor_class = getattr(transformers, PROCESSOR_CLASSES[self.model.config.model_type])
        processor = processor_class(image_processor=self.processor, tokenizer=self.tokenizer.tokenizer)
        inputs = processor(
            text=[self.tokenizer.clean_fn(text) for text in texts],
            padding="max_length",
            max_length=self.model.config.text_config.max_position_embeddings,
            truncation=True,
            return_tensors="pt",
        )
        return self.encode_text(inputs["input_ids"].to(device))  # SigLIP was trained with no mask, and CLIP needs none

    def save_config(self, directory: Path) -> None:
        self.model.config.save_pretrained(directory)
        self.processor.save_pretrained(directory)
        if self.tokenizer:
            self.tokenizer.save_pretrained(directory)
            cleaning_names = {function: name for name, function in TEXT_CLEANINGS.items()}
            write_tokenizer_config(
                directory, self.tokenizer.context_length, cleaning_names.get(self.tokenizer.clean_fn)
            )


def _load_model(name: str, directory: Path) -> Any:
    """Load the model `name` from `directory`, and reject unsupported types and incomplete checkpoints."""
    model, loading_info = _load_pretrained(transformers.AutoModel, directory)
    model_type = model.config.model_type
    if model_type == "clip_vision_model" and "visual_projection.weight" in loading_info["unexpected_keys"]:
        model, loading_info = _load_pretrained(transformers.CLIPVisionModelWithProjection, directory)
    if model_type == "timm_wrapper":
        raise UserError(f"{name} is one of timm's models. Give its name on the Hub as --teacher timm:NAME.")
    if model_type not in PROCESSOR_CLASSES and (
        model.main_input_name != "pixel_values" or hasattr(model, "text_model")
    ):
        raise UserError(
            f"{name} is a {model_type} model. From transformers, loopclip takes CLIP, SigLIP, SigLIP 2 at a fixed "
            "resolution (such as hf:google/siglip2-base-patch16-224), and image-only backbones."
        )
    missing_keys = set(loading_info["missing_keys"])
    untrained_keys = sorted(key for key in missing_keys if not key.startswith("pooler."))
    if untrained_keys:
        raise UserError(f"{name} has no weights for {untrained_keys[0]}. Choose a complete checkpoint.")
    if missing_keys:
        model.pooler = None
    return model


def _load_pretrained(model_class: Any, directory: Path) -> tuple[Any, dict[str, Any]]:
    return model_class.from_pretrained(
        directory,
        dtype="float32",
        trust_remote_code=False,
        output_loading_info=True,
        adapter_kwargs={"subfolder": "no-adapter"},  # or transformers would attach, unmerged, one that it finds
    )


def _load_tokenizer(name: str, files: ModelFiles, config: Any) -> HFTokenizer:
    directory = files.find_directory(VOCABULARY_FILES)
    if directory is None:  # transformers would make an empty tokenizer, which reads every word as unknown
        raise UserError(
            f"{name} has no tokenizer files, such as tokenizer.json. Save its tokenizer beside the weights: "
            "AutoTokenizer.from_pretrained(BASE_MODEL).save_pretrained(DIRECTORY)."
        )
    tokenizer = HFTokenizer(
        str(directory), context_length=config.text_config.max_position_embeddings, trust_remote_code=False
    )
    # SigLIP 2 was trained on lower-case text. Its checkpoints name GemmaTokenizer, which ignores do_lower_case.
    backend = tokenizer.tokenizer
    declares_lower_case = backend.init_kwargs.get("do_lower_case", "Gemma" in type(backend).__name__)
    tokenizer.clean_fn = TEXT_CLEANINGS["lower" if config.model_type == "siglip" and declares_lower_case else "none"]
    return tokenizer


def merge_adapter(model: Any, adapter_directory: Path) -> Any:
    """Merge the PEFT adapter in `adapter_directory` into the weights of `model`, and return the merged model.

    The adapter's tensors and the adapted layers must match one to one.
    """
    peft = import_extra("peft", "peft")
    config = peft.PeftConfig.from_pretrained(str(adapter_directory))
    with warnings.catch_warnings(action="ignore"):  # peft only warns of a mismatch, which is an error below
        adapted_model = peft.PeftModel(model, config)
        load_result = adapted_model.load_adapter(
            str(adapter_directory), adapted_model.active_adapter, torch_device="cpu"
        )
    mismatched_keys = [*load_result.missing_keys, *load_result.unexpected_keys]
    if mismatched_keys:
        raise UserError(
            f"The adapter in {adapter_directory} does not fit a {type(model).__name__}: {len(mismatched_keys):,} "
            f"tensors, such as {mismatched_keys[0]}, are missing or extra. Load it into the class that it was trained "
            "with, call merge_and_unload() and save_pretrained(), and give that directory as --teacher."
        )
    return adapted_model.merge_and_unload(safe_merge=True)
