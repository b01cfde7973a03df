"""Resolving a request to a run config: check it against the bank, and derive each setting that it leaves open."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from loopclip.bank.store.manifest import TRAIN
from loopclip.bank.store.reader import Bank, BankTexts
from loopclip.bank.teachers.loading import get_teacher_info
from loopclip.distill.config.architecture import AUTO, FROZEN, build_student_config
from loopclip.distill.config.recipe import MAX_STEPS, Recipe, ResolvedRecipe
from loopclip.distill.config.run_config import RunConfig, count_warmup_steps
from loopclip.distill.config.stages import Stage, can_inherit_from, plan_earlier_stages
from loopclip.distill.init.initialize import CAPTION_PROBE_ROW_COUNT
from loopclip.distill.losses.terms import get_loss_terms, get_required_inputs
from loopclip.distill.student import StudentConfig, count_parameters
from loopclip.distill.train.request import ResolvedRequest, check_parent_teacher
from loopclip.distill.train.size import build_size_table
from loopclip.models.config import TowerConfig, VisionConfig
from loopclip.runtime.compiler import has_compiler
from loopclip.runtime.device import DeviceContext
from loopclip.runtime.errors import UserError
from loopclip.runtime.seeding import sample_rows

CPU_BATCH_SIZE = 32
ACCELERATOR_BATCH_SIZE = 128
MIN_LARGE_BATCH_STEPS = 1000  # a GPU's larger batch may not cut a budget of epochs below this, which costs accuracy
BATCH_DOUBLING_STEPS = (20_000, 80_000)  # a run that would reach each of these doubles its batch size
DEFAULT_EPOCHS = 10  # for a tower that inherits nothing
MIN_EPOCHS = 3  # for an inherited image tower
EPOCH_REFERENCE_SPEEDUP = 4  # past this speedup, its epochs grow as the square root of the excess
MIN_CPU_ADAMW_WIDTH = 512
RELATIVE_LR = 0.02
FULL_RATE_STEPS = 500  # past this step count, RELATIVE_LR falls as the inverse square root
# Peak learning rates, measured at LR_REFERENCE_WIDTH and LR_REFERENCE_BATCH_SIZE.
MUON_LR = 2e-3
ADAMW_LR = 2e-4
LR_REFERENCE_WIDTH = 768
LR_REFERENCE_BATCH_SIZE = CPU_BATCH_SIZE
# Compiling saves time in proportion to the residual-stream values computed. Above these counts it repays its cost.
COMPILE_THRESHOLDS = {"cpu": 1e9, "cuda": 3e11}
PATCH_DROPOUT_SAVING = 0.75  # the assumed fraction of a step's work
ACTIVATIONS_PER_CHANNEL = 22  # saved for the backward pass, by one block for one token
BYTES_PER_PARAMETER = 16  # its value, its gradient and two moments


@dataclass
class RunConfigResolver:
    """Builds the run config of `resolved_request` for this training data and device."""

    resolved_request: ResolvedRequest
    bank: Bank
    rows: np.ndarray  # the bank rows to train on
    texts: BankTexts  # the unpaired texts to train on
    device_context: DeviceContext

    @cached_property
    def student_config(self) -> StudentConfig:
        """The student's architecture. Raises UserError if the bank or the device cannot train it."""
        self._check_training_data()
        parent = self.resolved_request.parent
        recipe = self.resolved_request.recipe
        if parent:
            check_parent_teacher(parent, self.bank, "--init" if recipe.init else "--inherit-from")
        if parent and recipe.init:
            return parent.run_config.shape
        config = build_student_config(recipe, get_teacher_info(self.bank), self.bank)
        if parent and not can_inherit_from(config, parent.run_config.shape, self.bank.teacher.embed_dim):
            raise UserError(
                f"This student cannot be pruned from --inherit-from {recipe.inherit_from}. Both must inherit from the "
                "teacher and have its embedding size and one patch size, and the new towers must be no wider or deeper."
            )
        parameter_count = sum(count_parameters(tower, config.embed_dim) for tower in config.trained_towers)
        # The operating system would kill the process with no message.
        if BYTES_PER_PARAMETER * parameter_count > self.device_context.get_memory_bytes():
            raise UserError(
                f"Training {parameter_count / 1e6:,.0f}M parameters takes more memory than there is. Lower --width."
            )
        return config

    def resolve_config(self, steps: int | None = None, batch_size: int | None = None) -> RunConfig:
        """Build the run config. `steps` and `batch_size`, where given, replace the recipe's."""
        request = self.resolved_request
        student_config = self.student_config
        recipe = request.recipe.with_values(batch_size=batch_size or request.recipe.batch_size)
        if steps is not None:
            recipe = recipe.with_values(steps=steps)
        steps, batch_size = self._resolve_budget(recipe)
        if request.has_separate_towers:
            steps, earlier_stages = self._plan_separate_towers(recipe, steps, batch_size)
        else:
            earlier_stages = self._plan_earlier_stages(steps)
        vision_row, text_row = build_size_table(student_config, self.bank.teacher)
        return RunConfig(
            request=request.compute_request_hash(self.bank.content_hash),
            seed=request.seed,
            bank=self.bank.name,
            bank_revision=self.bank.revision_number,
            bank_identity=self.bank.content_hash,
            parent_identity=request.parent.content_hash if request.parent else None,
            teacher=self.bank.teacher.name,
            recipe=request.recipe_name,
            arm=request.arm,
            loss=request.loss_weights,
            shape=student_config,
            settings=self._resolve_settings(steps, batch_size, earlier_stages),
            keeps_rotation=self._has_teacher_embed_dim and not self._is_basis_anchored,
            train_images=len(self.rows),
            train_texts=len(self.texts),
            vision_params=vision_row["params"],
            text_params=text_row["params"],
            earlier_stages=tuple(earlier_stages),
        ).with_config_hash()

    @property
    def _inherits_vision(self) -> bool:
        return self.student_config.vision.inherited and not self.student_config.frozen_vision

    @property
    def _has_teacher_embed_dim(self) -> bool:
        return self.student_config.embed_dim == self.bank.teacher.embed_dim

    @property
    def _is_basis_anchored(self) -> bool:
        """Whether a loss term ties the student's embedding basis to the teacher's."""
        # A frozen text tower is in the teacher's basis, so comparing images with it anchors them too.
        has_frozen_text = not self.student_config.text
        return any(
            term.matches_teacher_embeddings
            or term.anchors_embedding_basis
            or ("captions" in term.required_inputs and has_frozen_text)
            for term in get_loss_terms(self.resolved_request.loss_weights)
        )

    def _resolve_settings(self, steps: int, batch_size: int, earlier_stages: list[Stage]) -> ResolvedRecipe:
        """Derive every setting that the recipe leaves open, for `steps` steps of `batch_size`."""
        recipe = self.resolved_request.recipe
        config = self.student_config
        has_separate_towers = self.resolved_request.has_separate_towers
        # With separate towers, these two are the text tower's, and `earlier_stages` has the image tower's.
        optimizer_name = self._choose_optimizer(None if has_separate_towers else config.vision)
        relative_lr = self._choose_relative_lr(0 if has_separate_towers else steps)
        image_steps = sum(stage.step_count for stage in earlier_stages) if has_separate_towers else steps
        text_lr = None
        if config.text:
            if recipe.text_lr and relative_lr and config.text.inherited:
                raise UserError(
                    "An inherited text tower's learning rates come from --relative-lr, so "
                    f"--text-lr {recipe.text_lr:g} would go unused. Set --relative-lr instead, or add --lr."
                )
            text_lr = recipe.text_lr or recipe.lr or _choose_learning_rate(config.text, optimizer_name, batch_size)
        largest_config = config.model_copy(update={"vision": earlier_stages[0].vision}) if earlier_stages else config
        micro_batch_size = recipe.micro_batch or estimate_micro_batch_size(
            largest_config, batch_size, self.device_context
        )
        dropout_step_count = self._count_patch_dropout_steps(image_steps)
        tokenizer_path = Path(recipe.tokenizer.removeprefix("hf:"))
        resolved_values: dict[str, Any] = dict(recipe) | {
            "student": str(config.vision.layout) if recipe.student == AUTO else recipe.student,
            "text": str(config.text.layout) if config.text and recipe.text == AUTO else recipe.text,
            "tokenizer": f"hf:{tokenizer_path.name}" if tokenizer_path.is_absolute() else recipe.tokenizer,
            "fit_head": recipe.fit_head and self._is_basis_anchored and self._has_teacher_embed_dim,
            "separate_towers": has_separate_towers,
            "steps": steps,
            "epochs": None,
            "minutes": None,
            "batch_size": batch_size,
            "micro_batch": min(batch_size, micro_batch_size),
            "optimiser": optimizer_name,
            "lr": recipe.lr or _choose_learning_rate(config.trained_towers[0], optimizer_name, batch_size),
            "relative_lr": relative_lr,
            "text_lr": text_lr,
            "warmup_steps": count_warmup_steps(recipe, steps),
            "light_steps": dropout_step_count,
            "precision": self.device_context.precision,
            "compile": self._should_compile((image_steps - PATCH_DROPOUT_SAVING * dropout_step_count) * batch_size),
        }
        # Not validated again: that would turn integer defaults into floats in the ledger's `config`.
        return ResolvedRecipe.model_construct(**resolved_values)

    def _resolve_budget(self, recipe: Recipe) -> tuple[int, int]:
        """Return the step count and the batch size for `recipe`. A long run takes larger batches."""
        epochs = recipe.epochs
        if recipe.steps is None and not epochs:
            epochs = self._choose_epochs()
        input_count = len(self.texts if self.student_config.frozen_vision else self.rows)
        base_size = CPU_BATCH_SIZE if self.device_context.device.type == "cpu" else ACCELERATOR_BATCH_SIZE
        while epochs and base_size > CPU_BATCH_SIZE and epochs * (input_count // base_size) < MIN_LARGE_BATCH_STEPS:
            base_size //= 2
        steps = 0 if recipe.steps is None else recipe.steps
        for doubling_count, step_limit in enumerate((*BATCH_DOUBLING_STEPS, math.inf)):
            batch_size = min(recipe.batch_size or base_size * 2**doubling_count, input_count)
            if epochs:
                steps = math.ceil(epochs * (input_count // batch_size))
            if steps < step_limit:
                break
        if steps > MAX_STEPS:
            raise UserError(f"--epochs {epochs:g} is over {MAX_STEPS:,} steps. Give fewer.")
        min_batch_size = max(term.min_batch_size for term in get_loss_terms(self.resolved_request.loss_weights))
        if batch_size < min_batch_size:
            raise UserError(
                f"The arm {self.resolved_request.arm} compares several images, and the batch size is {batch_size}. "
                f"Use --batch-size {min_batch_size} or more."
            )
        return steps, batch_size

    def _choose_epochs(self) -> float:
        """Choose the default epochs: an inherited tower sees each stored view about once, and a small one more."""
        if not self._inherits_vision:
            return DEFAULT_EPOCHS
        student_gmacs = self.student_config.vision.count_gmacs(self.student_config.embed_dim)
        speedup = (self.bank.teacher.vision_gmacs or 0) / student_gmacs
        return max(self.bank.revision.views, MIN_EPOCHS) * math.sqrt(max(speedup / EPOCH_REFERENCE_SPEEDUP, 1))

    def _choose_optimizer(self, vision: VisionConfig | None) -> str:
        """Return --optimiser, or choose one for the stage that trains the image tower `vision`, if any."""
        requested = self.resolved_request.recipe.optimiser
        config = self.student_config
        if requested != "auto":
            return requested
        # On a CPU, Muon's step at this width costs more than the batch, and an exact copy trains well without it.
        is_wide_copy = (
            self._inherits_vision and vision and MIN_CPU_ADAMW_WIDTH <= vision.width == self.bank.teacher.width
        )
        trains_text = config.text and not self.resolved_request.has_separate_towers
        if is_wide_copy and not trains_text and self.device_context.device.type == "cpu":
            return "adamw"
        return "whitened" if any(tower.inherited for tower in config.trained_towers) else "muon"

    def _choose_relative_lr(self, steps: int) -> float | None:
        """Return the recipe's rate, or else a lower one for more `steps` of an image tower, which would forget."""
        recipe = self.resolved_request.recipe
        if recipe.lr or recipe.relative_lr:
            return recipe.relative_lr
        decay = math.sqrt(FULL_RATE_STEPS / max(steps, FULL_RATE_STEPS)) if self._inherits_vision else 1
        return float(f"{RELATIVE_LR * decay:.2g}")

    def _count_patch_dropout_steps(self, steps: int) -> int:
        request = self.resolved_request
        # Stored layers are compared patch by patch, so no patch may be dropped.
        if "layers" in get_required_inputs(request.loss_weights) or self.student_config.frozen_vision:
            return 0
        return min(request.recipe.light_steps, math.floor(request.recipe.light_share * steps))

    def _plan_separate_towers(self, recipe: Recipe, steps: int, batch_size: int) -> tuple[int, list[Stage]]:
        """Return the step count of a run that trains its towers in turn, and its image tower's stages.

        If `recipe` sets the `steps`, each tower gets half. Otherwise they are the image tower's, from its epochs.
        """
        if recipe.steps is None:
            image_steps = steps
            steps += math.ceil((recipe.epochs or DEFAULT_EPOCHS) * max(len(self.texts) // batch_size, 1))
        else:
            image_steps = steps - steps // 2
        vision = self.student_config.vision
        stages = self._plan_earlier_stages(image_steps)
        last_step_count = image_steps - sum(stage.step_count for stage in stages)
        stages.append(Stage(vision=vision, step_count=last_step_count, optimiser=self._choose_optimizer(vision)))
        relative_lr = self._choose_relative_lr(image_steps)
        return steps, [stage.model_copy(update={"relative_lr": relative_lr}) for stage in stages]

    def _plan_earlier_stages(self, steps: int) -> list[Stage]:
        request = self.resolved_request
        starts_from_teacher = self._inherits_vision and self._has_teacher_embed_dim and not request.parent
        if not (request.recipe.stages and starts_from_teacher) or self._count_patch_dropout_steps(steps):
            return []
        teacher_towers = get_teacher_info(self.bank).towers
        if not (teacher_towers and teacher_towers.vision):
            return []
        config = self.student_config
        stages = plan_earlier_stages(config.vision, teacher_towers.vision, config.embed_dim, steps)
        return [stage.model_copy(update={"optimiser": self._choose_optimizer(stage.vision)}) for stage in stages]

    def _should_compile(self, sample_count: float) -> bool:
        """Return --compile if it is set, or else whether training on `sample_count` images repays compiling."""
        if self.student_config.frozen_vision:  # only an image tower is compiled
            return False
        requested = self.resolved_request.recipe.compile
        device_type = self.device_context.device.type
        if requested and not has_compiler(device_type):
            raise UserError(
                f"Compiling for {device_type} needs a C++ compiler, Python's headers and, on CUDA, Triton and a GPU of "
                "compute capability 7.0 or more. Leave out --compile."
            )
        if requested is not None:
            return requested
        vision = self.student_config.vision
        value_count = sample_count * vision.tokens * vision.width * vision.layout.depth
        values_per_rank = value_count / self.device_context.distributed.world_size
        return values_per_rank > COMPILE_THRESHOLDS.get(device_type, math.inf) and has_compiler(device_type)

    def _check_training_data(self) -> None:
        """Raise UserError if the bank lacks the samples or the features that the request trains on."""
        recipe = self.resolved_request.recipe
        bank = self.bank
        trains_text_alone = recipe.student == FROZEN or self.resolved_request.has_separate_towers
        if trains_text_alone and len(self.texts) < 2 and bank.teacher.has_text:
            raise UserError(
                f"The bank {bank.name} has {len(self.texts)} texts or captions to train on, once the scored ones "
                "are left out. Training needs 2. Add some with `bank add --texts FILE`."
            )
        if recipe.student == FROZEN:
            return
        if bank.text_parts and not bank.revision.splits[TRAIN]:
            raise UserError(
                f"The bank {bank.name} has texts but no training images, and this run would train an image tower. "
                "Use --recipe text, or add images with `bank add --data`."
            )
        if len(self.rows) < 2:
            cause = "that --where selects" if recipe.where else "once its hold-out and evaluation images are left out"
            raise UserError(f"The bank {bank.name} has {len(self.rows)} training images {cause}. Training needs 2.")
        missing_input = self._describe_missing_input()
        if missing_input:
            raise UserError(f"The arm {self.resolved_request.arm} {missing_input}")

    def _describe_missing_input(self) -> str | None:
        """Describe an input that the loss needs and the bank lacks, as the predicate of a sentence about the arm."""
        request = self.resolved_request
        teacher = self.bank.teacher
        required_inputs = get_required_inputs(request.loss_weights)
        needs_captions = "captions" in required_inputs
        trains_text = request.recipe.text != FROZEN
        if "layers" in required_inputs and not self.bank.manifest.layers:
            return "needs the teacher's intermediate features. Build the bank with `bank build --layers all`."
        if "consensus" in required_inputs and not self.bank.revision.consensus:
            return (
                "needs a consensus of teachers. Run `bank build --teacher` for each on the same images, "
                "then `bank consensus BANK BANK…`."
            )
        if not teacher.has_text and ("teacher's text" in required_inputs or (needs_captions and not trains_text)):
            return f"needs the teacher's text tower, and {teacher.name} has none. Build a bank with a CLIP."
        matches_teacher = any(term.matches_teacher_embeddings for term in get_loss_terms(request.loss_weights))
        if trains_text and not needs_captions and not (teacher.has_text and matches_teacher):
            return "has no term that trains a text tower. Use --text frozen, or add clip=1 to --loss."
        if ((trains_text and not self.texts) or needs_captions) and not self._has_captions():
            return (
                f"with --text {request.recipe.text} needs captions, and the training images have none. "
                "Give `bank build --data` a caption table, or use --arm blend --text frozen."
            )
        return None

    def _has_captions(self) -> bool:
        return bool(self.bank.read_metadata(sample_rows(self.rows, CAPTION_PROBE_ROW_COUNT, 0)).caption_count.any())


def estimate_micro_batch_size(config: StudentConfig, batch_size: int, device_context: DeviceContext) -> int:
    """Divide one rank's part of `batch_size` evenly, so that `config`'s activations take about half of its memory."""
    local_batch_size = math.ceil(batch_size / device_context.distributed.world_size)
    activations_per_sample = sum(
        tower.layout.depth * tower.tokens * (ACTIVATIONS_PER_CHANNEL * tower.width + tower.heads * tower.tokens)
        for tower in config.trained_towers
    )
    activation_bytes = local_batch_size * activations_per_sample * device_context.dtype.itemsize
    micro_batch_count = max(1, math.ceil(2 * activation_bytes / device_context.get_memory_bytes()))
    return math.ceil(local_batch_size / micro_batch_count)


def _choose_learning_rate(config: TowerConfig, optimizer_name: str, batch_size: int) -> float:
    """Choose a peak learning rate: lower for a wide or inherited tower `config`, higher for a large `batch_size`."""
    reference_lr = MUON_LR if optimizer_name != "adamw" and not config.inherited else ADAMW_LR
    lr = reference_lr * (LR_REFERENCE_WIDTH / config.width) ** 0.5 * (batch_size / LR_REFERENCE_BATCH_SIZE) ** 0.25
    return float(f"{lr:.2g}")
