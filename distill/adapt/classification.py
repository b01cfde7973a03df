"""`adapt_fewshot` and `adapt_unlearn`: the adaptations that train and score on labeled images."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch

from loopclip.bank.sources import SourceOptions
from loopclip.bank.store.manifest import is_bank_directory
from loopclip.bank.store.reader import open_bank
from loopclip.distill.adapt.runner import AdaptationResult, AdaptationRunner, TrainingOutput
from loopclip.distill.runs.checkpoint import BankNotFoundError
from loopclip.distill.runs.loading import LoadedModel, load_model
from loopclip.evals.adapt import diet, fewshot, unlearn
from loopclip.evals.adapt.labeled_data import (
    LabeledData,
    Predictions,
    Shot,
    compute_shot_fingerprints,
    load_bank_data,
    load_source_data,
    predict_labels,
)
from loopclip.evals.adapt.lora import Adapters
from loopclip.evals.contamination import SplitFingerprints, TrainingImageIndex
from loopclip.runtime.config import ensure_list, validate_config
from loopclip.runtime.device import create_device_context
from loopclip.runtime.errors import UserError
from loopclip.runtime.seeding import derive_seed
from loopclip.runtime.sql import Row
from loopclip.runtime.workspace import PathLike, Workspace

RANDOM_CLASS_SEED_COUNT = 5


def adapt_fewshot(
    model: PathLike,
    *,
    data: PathLike | None = None,
    test: PathLike | None = None,
    shots: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    seeds: Sequence[int] | int = (0,),
    name: str | None = None,
    options: SourceOptions | None = None,
    bank: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    home: PathLike | None = None,
) -> AdaptationResult:
    """Train CLIP-LoRA adapters for `model` on `shots` images of each class, once for each of `seeds`.

    `data` is a labeled source (default: the bank's images), and `test` supplies the test images if `data` has no test
    split. Settings that are None take their published values. Returns each seed's accuracy before and after.
    """
    settings = {"shots": shots, "steps": steps, "batch_size": batch_size, "lr": lr}
    config = validate_config(fewshot.FewShotConfig, settings)
    base = load_model(model, create_device_context(device, precision), bank, home).require_text_tower()
    labeled_data = _load_requested_data(data, test, options) or _load_default_data(base, bank, home)
    predictor = _UnseenImagePredictor(base, labeled_data)

    def train_seed(adapters: Adapters, seed: int, checkpoint_path: Path) -> TrainingOutput:
        sampled_shots = labeled_data.sample_shots(config.shots, seed)
        fingerprints = compute_shot_fingerprints(sampled_shots)
        before = predictor.predict_before(fingerprints)
        adapters.train(True)
        fewshot.train_adapters(base.embedder, adapters, labeled_data, sampled_shots, config, seed)
        adapters.train(False)
        after = predictor.predict_after(fingerprints)
        row = _build_accuracy_row(labeled_data, "accuracy", before, after, before.labels >= 0)
        return TrainingOutput([row | {"step": config.total_steps, "shots": config.shots}], fingerprints)

    runner = AdaptationRunner(
        task="fewshot",
        base=base,
        config=config,
        lora_config=fewshot.LORA_CONFIG,
        data_fingerprint=labeled_data.fingerprint,
        template=labeled_data.select_template(),
        workspace=Workspace(home),
    )
    return runner.run_seeds(seeds, name, train_seed)


def adapt_unlearn(
    model: PathLike,
    *,
    data: PathLike | None = None,
    test: PathLike | None = None,
    forget: Sequence[str] | str = (),
    method: Literal["margin", "diet"] | None = None,
    shots: int | None = None,
    steps: int | None = None,
    lr: float | None = None,
    seeds: Sequence[int] | int | None = None,
    name: str | None = None,
    options: SourceOptions | None = None,
    bank: PathLike | None = None,
    device: str = "auto",
    precision: str = "fp32",
    home: PathLike | None = None,
) -> AdaptationResult:
    """Train adapters that make `model` forget the classes in `forget`, from `shots` images of each.

    The `method` "margin", the default, also reads training images of the other classes, and "diet" does not. If
    `forget` is empty, each seed forgets a different random class, and `seeds` defaults to five. `data` and `test` are
    as in `adapt_fewshot`. Returns the accuracy before and after, on the forgotten and on the retained classes.
    """
    is_diet = method == "diet"
    if is_diet and lr is None:
        lr = diet.DEFAULT_LR
    settings = {"method": method, "forget": ensure_list(forget), "shots": shots, "steps": steps, "lr": lr}
    config = validate_config(unlearn.UnlearningConfig, settings)
    base = load_model(model, create_device_context(device, precision), bank, home).require_text_tower()
    if steps is None and not is_diet:
        width = base.config.vision.width if base.config else base.teacher.width
        config = config.model_copy(update={"steps": unlearn.choose_step_count(width)})
    labeled_data = _load_requested_data(data, test, options) or _load_default_data(base, bank, home)
    requested_labels = _find_labels_to_forget(labeled_data, config.forget)
    predictor = _UnseenImagePredictor(base, labeled_data)
    # Consecutive seeds cover all the classes before any repeats.
    class_count = len(labeled_data.classes)
    shuffled_labels = random.Random(derive_seed(0, "forget")).sample(range(class_count), class_count)

    def train_seed(adapters: Adapters, seed: int, checkpoint_path: Path) -> TrainingOutput:
        labels = requested_labels or [shuffled_labels[seed % class_count]]
        sampled_shots = [shot for label in labels for shot in labeled_data.sample_shots(config.shots, seed, label)]
        retained_shots = [] if is_diet else _sample_retained_shots(labeled_data, labels, seed)
        fingerprints = compute_shot_fingerprints(sampled_shots + retained_shots)
        before = predictor.predict_before(fingerprints)
        inputs = unlearn.load_inputs(base.embedder, labeled_data, sampled_shots)
        adapters.train(True)
        if is_diet:
            diet.train_adapters(base.embedder, adapters, inputs, config)
        else:
            unlearn.train_adapters(base.embedder, adapters, inputs, retained_shots, config)
        adapters.train(False)
        after = predictor.predict_after(fingerprints)
        is_forgotten = torch.isin(before.labels, torch.tensor(labels))
        shared_columns = {
            "step": config.steps,
            "shots": config.shots,
            "forgotten": ", ".join(labeled_data.classes[label] for label in labels),
        }
        rows = [
            _build_accuracy_row(labeled_data, metric, before, after, mask) | shared_columns
            for metric, mask in (("forget_accuracy", is_forgotten), ("retained_accuracy", ~is_forgotten))
        ]
        return TrainingOutput(rows, fingerprints)

    runner = AdaptationRunner(
        task="unlearn",
        base=base,
        config=config,
        lora_config=diet.LORA_CONFIG if is_diet else unlearn.LORA_CONFIG,
        data_fingerprint=labeled_data.fingerprint,
        template=labeled_data.select_template(),
        workspace=Workspace(home),
    )
    if seeds is None:
        seeds = range(1 if requested_labels else RANDOM_CLASS_SEED_COUNT)
    return runner.run_seeds(seeds, name, train_seed)


def _sample_retained_shots(data: LabeledData, forgotten_labels: Sequence[int], seed: int) -> list[Shot]:
    shots = data.sample_other_classes(unlearn.RETAINED_IMAGE_COUNT, seed, forgotten_labels)
    if not shots:
        raise UserError("The training split has no readable image of a retained class. Add some, or use --method diet.")
    return shots


@dataclass
class _UnseenImagePredictor:
    """Classifies the test images that neither `base` nor its adapters were trained on."""

    base: LoadedModel
    data: LabeledData

    def predict_before(self, shot_fingerprints: SplitFingerprints) -> Predictions:
        """Return the predictions without adapters. The first call must precede any training."""
        return self._initial_predictions.exclude_seen(TrainingImageIndex.from_fingerprints(*shot_fingerprints))

    def predict_after(self, shot_fingerprints: SplitFingerprints) -> Predictions:
        """Return the predictions with the current adapters."""
        return self._predict_labels().exclude_seen(TrainingImageIndex.from_fingerprints(*shot_fingerprints))

    @cached_property
    def _initial_predictions(self) -> Predictions:
        return self._predict_labels()  # new adapters are the identity, so this holds for every seed

    def _predict_labels(self) -> Predictions:
        predictions = predict_labels(self.base.embedder, self.data, self.data.select_template())
        return predictions.exclude_seen(self.base.get_training_images())


def _build_accuracy_row(
    data: LabeledData, metric: str, before: Predictions, after: Predictions, mask: torch.Tensor
) -> Row:
    score_before = before.estimate_accuracy(mask)
    score_after = after.estimate_accuracy(mask)
    return {
        "dataset": data.name,
        "metric": metric,
        "images": int(mask.sum()),
        "classes": len(data.classes),
        "score_before": score_before.value,
        "score_after": score_after.value,
        "se_score_before": score_before.error,
        "se_score_after": score_after.error,
    }


def _load_requested_data(
    data: PathLike | None, test: PathLike | None, options: SourceOptions | None
) -> LabeledData | None:
    if data is None and test is not None:
        raise UserError(f"--test {test} needs --data, which gives the images to adapt on.")
    return None if data is None else load_source_data(data, test, options or SourceOptions())


def _load_default_data(base: LoadedModel, bank: PathLike | None, home: PathLike | None) -> LabeledData:
    """Load the images of the bank of `base`. If it is gone, use `bank`, or else the bank that now has its name."""
    try:
        return load_bank_data(base.bank_opener() if base.bank_opener else open_bank(bank, home))
    except BankNotFoundError:
        assert base.run is not None
        bank_name = base.run.run_config.bank
    if bank is None and not is_bank_directory(Workspace(base.run.workspace_directory).get_bank_directory(bank_name)):
        raise UserError(f"The run's bank, {bank_name}, is gone. Give the images to adapt on with --data or --bank.")
    return load_bank_data(open_bank(bank or bank_name, base.run.workspace_directory))


def _find_labels_to_forget(data: LabeledData, names: Sequence[str]) -> list[int]:
    """Return the labels of the classes `names` in `data`, ignoring case and underscores."""

    def normalize_name(name: str) -> str:
        return name.casefold().replace("_", " ").strip()

    class_names = [normalize_name(name) for name in data.classes]
    for name in names:
        if normalize_name(name) not in class_names:
            raise UserError(
                f"--forget: there is no class {name!r}. The classes include {', '.join(data.classes[:20])}."
            )
    requested_names = {normalize_name(name) for name in names}
    labels = [label for label, name in enumerate(class_names) if name in requested_names]
    if len(labels) == len(class_names):
        raise UserError(
            "--forget names every class, but unlearning moves images to a retained one. Leave at least one."
        )
    return labels
