"""`adapt_ground`, which trains a model to find boxes, and `locate`, which predicts a box with the result."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from PIL import ImageDraw

from loopclip.bank.images import UnreadableImageError, decode_image, read_image_bytes
from loopclip.bank.sources import SourceOptions
from loopclip.bank.sources.checksums import hash_file_contents
from loopclip.distill.adapt.runner import (
    ADDED_MODULE_PREFIX,
    AdaptationResult,
    AdaptationRunner,
    TrainingOutput,
    get_base_metadata,
)
from loopclip.distill.runs.checkpoint import load_tensors, save_tensors
from loopclip.distill.runs.loading import LoadedModel, find_adaptation, load_adaptation, load_model
from loopclip.evals.adapt.grounding.annotations import Phrase, read_phrases
from loopclip.evals.adapt.grounding.data import filter_readable_phrases, get_square_view, get_true_corners
from loopclip.evals.adapt.grounding.features import FrozenFeatures
from loopclip.evals.adapt.grounding.head_trainer import HeadConfig, create_head, predict_corners, train_head
from loopclip.evals.adapt.grounding.metrics import compute_box_accuracy, score_with_baselines
from loopclip.evals.adapt.grounding.model import Backbone, Grounder
from loopclip.evals.adapt.grounding.trainer import (
    LORA_CONFIG,
    GroundingConfig,
    GroundingPredictor,
    GroundingTrainer,
    get_published_settings,
)
from loopclip.evals.adapt.lora import Adapters
from loopclip.evals.contamination import SplitFingerprints, TrainingImageIndex
from loopclip.evals.metrics import estimate_proportions
from loopclip.runtime.config import validate_config
from loopclip.runtime.console import log_info
from loopclip.runtime.device import create_device_context
from loopclip.runtime.errors import UserError
from loopclip.runtime.output_files import write_output_file
from loopclip.runtime.seeding import hash_json
from loopclip.runtime.workspace import PathLike, Workspace

HASHED_IMAGES_PER_SPLIT = 200
HIVG_ONLY_SETTINGS = ("micro_batch", "augment", "text_layers")


class _TrainedGrounder(NamedTuple):
    module: torch.nn.Module
    predict_corners: Callable[[Sequence[Phrase]], torch.Tensor]
    step_count: int


def adapt_ground(
    model: PathLike,
    *,
    data: PathLike,
    method: Literal["head", "hivg"] | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    micro_batch: int | None = None,
    lr: float | None = None,
    augment: bool | None = None,
    width: int | None = None,
    layers: int | None = None,
    text_layers: Literal["last", "two", "all"] | None = None,
    box_format: Literal["xyxy", "xywh"] | None = None,
    seeds: Sequence[int] | int = (0,),
    name: str | None = None,
    options: SourceOptions | None = None,
    bank: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    home: PathLike | None = None,
) -> AdaptationResult:
    """Train `model` to find the boxes of the phrases in `data`, once for each of `seeds`.

    `method` is "head", which trains a small head on frozen features, or "hivg". The default is "head", unless
    `micro_batch`, `augment` or `text_layers` is set. Returns the accuracy on each test split, and two baselines.
    """
    settings = {
        "epochs": epochs,
        "batch_size": batch_size,
        "micro_batch": micro_batch,
        "lr": lr,
        "augment": augment,
        "width": width,
        "layers": layers,
        "text_layers": text_layers,
        "box_format": box_format,
    }
    config = _resolve_config(method, settings, data)
    annotated_splits = read_phrases(str(data), options or SourceOptions(), config.box_format)
    test_splits = [split for split in annotated_splits if split not in ("train", "val")]
    base = load_model(model, create_device_context(device, precision), bank, home).require_text_tower()
    if base.config is None:
        raise UserError(f"Grounding cannot read the layers of {base.name}. Distil a student from it and use that.")

    @cache
    def load_splits() -> tuple[dict[str, list[Phrase]], SplitFingerprints]:
        """Return the usable phrases of each split, and the fingerprints of the training images."""
        splits = {}
        excluded_images = TrainingImageIndex()
        splits["train"], train_fingerprints = filter_readable_phrases(
            "train", annotated_splits["train"], excluded_images
        )
        excluded_images += TrainingImageIndex.from_fingerprints(*train_fingerprints)
        splits["val"], val_fingerprints = filter_readable_phrases("val", annotated_splits["val"], excluded_images)
        excluded_images += TrainingImageIndex.from_fingerprints(*val_fingerprints) + base.get_training_images()
        for split in test_splits:
            splits[split], _ = filter_readable_phrases(split, annotated_splits[split], excluded_images)
        return splits, train_fingerprints

    @cache
    def load_features() -> FrozenFeatures:
        return FrozenFeatures(base.embedder, [phrase for phrases in load_splits()[0].values() for phrase in phrases])

    def train_seed(adapters: Adapters, seed: int, checkpoint_path: Path) -> TrainingOutput:
        splits, train_fingerprints = load_splits()
        if isinstance(config, HeadConfig):
            trained = _train_head(base, load_features(), splits, config, seed)
        else:
            trained = _train_hivg(base, adapters, splits, config, seed, checkpoint_path)
        rows = []
        for split in test_splits:
            scores = score_with_baselines(trained.predict_corners, splits[split], splits["train"], seed)
            image_count = len({phrase.image_path for phrase in splits[split]})
            rows += [
                {
                    "dataset": f"{Path(data).name}/{split}",
                    "metric": metric,
                    "score_before": None,
                    "score_after": score.value,
                    "se_score_after": score.error,
                    "images": image_count,
                    "captions": len(splits[split]),
                    "step": trained.step_count,
                }
                for metric, score in estimate_proportions(scores, image_count).items()
            ]
        return TrainingOutput(rows, train_fingerprints, trained.module)

    runner = AdaptationRunner(
        task="ground",
        base=base,
        config=config,
        lora_config=None if isinstance(config, HeadConfig) else LORA_CONFIG,
        data_fingerprint=_hash_annotations(Path(data).name, annotated_splits),
        template=None,
        workspace=Workspace(home),
    )
    return runner.run_seeds(seeds, name, train_seed)


def _resolve_config(method: str | None, settings: dict[str, Any], data: PathLike) -> HeadConfig | GroundingConfig:
    """Return the config of `method` with `settings`. HiVG's published defaults depend on the name of `data`."""
    if method not in (None, "head", "hivg"):
        raise UserError(f"Unknown method {method!r}. Use --method with head or hivg.")
    hivg_flags = [f"--{key.replace('_', '-')}" for key in HIVG_ONLY_SETTINGS if settings[key] is not None]
    if method == "head" and hivg_flags:
        raise UserError(f"{hivg_flags[0]} applies only to --method hivg. Remove one of the two.")
    if method != "hivg" and not hivg_flags:
        return validate_config(HeadConfig, settings)
    published_settings = get_published_settings("/".join(Path(data).resolve().parts[-2:]))
    text_layers = settings["text_layers"] or published_settings["text_layers"]
    return validate_config(GroundingConfig, published_settings | settings | {"text_layers": text_layers})


def _train_head(
    base: LoadedModel, features: FrozenFeatures, splits: dict[str, list[Phrase]], config: HeadConfig, seed: int
) -> _TrainedGrounder:
    head = create_head(base.embedder.model.visual, config)
    train_head(head, features, splits["train"], config, seed)
    accuracy = compute_box_accuracy(predict_corners(head, features, splits["val"]), get_true_corners(splits["val"]))
    log_info(f"The validation accuracy is {accuracy:.4f}.")
    return _TrainedGrounder(head, partial(predict_corners, head, features), config.count_steps(len(splits["train"])))


def _train_hivg(
    base: LoadedModel,
    adapters: Adapters,
    splits: dict[str, list[Phrase]],
    config: GroundingConfig,
    seed: int,
    checkpoint_path: Path,
) -> _TrainedGrounder:
    """Train HiVG. It resumes from `checkpoint_path` if that exists, and is saved there after each phase."""
    predictor = _create_hivg_predictor(base, config)
    trainer = GroundingTrainer(predictor, adapters, splits, config, seed)
    log_info(f"Phases of {trainer.step_counts} steps. HiVG's bridges read {config.text_layers} of the text layers.")
    first_phase = 0
    if checkpoint_path.exists():
        state_dict, metadata = load_tensors(checkpoint_path)
        trainer.load_state_dict(state_dict)
        first_phase = metadata["phases"]
        log_info(f"Continuing after phase {first_phase}.")
    for phase in range(first_phase, len(trainer.step_counts)):
        trainer.run_phase(phase)
        save_tensors(checkpoint_path, trainer.state_dict(), phases=phase + 1, **get_base_metadata(base))
    trainer.eval()
    return _TrainedGrounder(predictor.grounder, predictor.predict_corners, sum(trainer.step_counts))


def _hash_annotations(dataset_name: str, splits: dict[str, list[Phrase]]) -> str:
    """Hash all the phrases and boxes of `splits`, and the contents of a sample of their images."""
    annotations = {
        split: [(phrase.image_path.name, phrase.text, phrase.box) for phrase in phrases]
        for split, phrases in splits.items()
    }
    sampled_paths = [
        phrase.image_path
        for phrases in splits.values()
        for phrase in phrases[:: len(phrases) // HASHED_IMAGES_PER_SPLIT + 1]
    ]
    return hash_json(annotations, hash_file_contents(dataset_name, sampled_paths, len(sampled_paths)))


def locate(
    adaptation: PathLike,
    image: PathLike,
    phrase: str,
    *,
    out: PathLike | None = None,
    force: bool = False,
    bank: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    home: PathLike | None = None,
) -> dict[str, float]:
    """Predict the box that `phrase` describes in `image`, with `adaptation`, a result of `adapt_ground`.

    Returns x0, y0, x1 and y1 in the pixels of the upright image. If `out` is given, a copy with the box is saved there.
    `force` replaces an `out` that this function did not write.
    """
    adaptation_directory = find_adaptation(adaptation, home)
    image_path = Path(image)
    try:
        decoded_image = decode_image(read_image_bytes(image_path))
    except UnreadableImageError as error:
        raise UserError(f"The image {image_path} cannot be read: {error}.") from error
    if out and (
        Path(out).suffix.lower() not in (".png", ".jpg", ".jpeg") or Path(out).resolve() == image_path.resolve()
    ):
        raise UserError(f"--out {out} must end in .png or .jpg, and differ from the image.")
    wrong_model_message = f"{adaptation} is not a finished result of `loopclip adapt ground`."
    if adaptation_directory is None:
        raise UserError(wrong_model_message)
    model, tensors, metadata = load_adaptation(adaptation_directory, create_device_context(device, precision), bank)
    if metadata["task"] != "ground":
        raise UserError(wrong_model_message)
    corners = _predict_box(model, tensors, metadata["settings"], Phrase(image_path, phrase, (0, 0, 0, 0)))
    view = get_square_view(*decoded_image.size)
    box = [
        min(max(view[index % 2] + edge * (view.x1 - view.x0), 0.0), decoded_image.size[index % 2])
        for index, edge in enumerate(corners)
    ]
    if out:
        ImageDraw.Draw(decoded_image).rectangle(box, outline="red", width=max(1, max(decoded_image.size) // 100))
        with write_output_file(out, "adapt locate", force) as temporary_path:
            decoded_image.save(temporary_path, "PNG" if Path(out).suffix.lower() == ".png" else "JPEG")
    return dict(zip(("x0", "y0", "x1", "y1"), map(float, box), strict=True))


def _predict_box(
    model: LoadedModel, tensors: dict[str, torch.Tensor], settings: dict[str, Any], phrase: Phrase
) -> list[float]:
    """Return the corners for `phrase`, from the grounder that an adaptation's `tensors` and `settings` describe."""
    state_dict = {
        name.removeprefix(ADDED_MODULE_PREFIX): tensor
        for name, tensor in tensors.items()
        if name.startswith(ADDED_MODULE_PREFIX)
    }
    if settings.get("method") == "head":
        head = create_head(model.embedder.model.visual, validate_config(HeadConfig, settings))
        head.load_state_dict(state_dict)
        return predict_corners(head, FrozenFeatures(model.embedder, [phrase]), [phrase])[0].tolist()
    predictor = _create_hivg_predictor(model, validate_config(GroundingConfig, settings))
    predictor.grounder.load_state_dict(state_dict)
    return predictor.predict_corners([phrase])[0].tolist()


def _create_hivg_predictor(base: LoadedModel, config: GroundingConfig) -> GroundingPredictor:
    """Build a randomly initialized grounder on the towers of `base`."""
    embedder = base.embedder
    assert embedder.tokenizer is not None
    student = embedder.model
    text_tower = student.text or student.frozen_text
    backbone = Backbone(
        vision=student.visual,
        text=text_tower,
        num_prefix_tokens=student.visual.num_prefix_tokens,
        pad_id=text_tower.pad_id,
        trim_tokens=text_tower.trim_tokens,
        logit_scale=student.logit_scale.exp().item(),
    )
    device = embedder.device_context.device
    example_image = torch.zeros(1, 3, embedder.preprocess.size, embedder.preprocess.size, device=device)
    example_tokens = embedder.tokenizer(["a"]).to(device)
    return GroundingPredictor(embedder, Grounder(backbone, config, example_image, example_tokens).to(device))
