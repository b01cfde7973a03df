"""The optimizers: their parameter groups and the learning-rate schedule."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from loopclip.distill.config.recipe import ResolvedRecipe
from loopclip.distill.config.run_config import RunConfig
from loopclip.distill.train.muon import Muon
from loopclip.runtime.device import run_concurrently
from loopclip.runtime.optimizer import FusedAdamW, Optimizer

INHERITED_NORM_LR_MULTIPLIER = 10  # of --lr: an inherited tower's norms and gates must adapt faster than its matrices
# Fractions of --relative-lr. AdamW's updates are correlated across a tensor, which a pruned tower tolerates far less.
ADAMW_LR_FRACTION = 0.015
GATE_LR_FRACTION = 0.6  # only the gates let loop iterations use shared heads and neurons differently
LINEAR_WEIGHT_SUFFIXES = ("_weight", ".kernel", ".head", ".adapter", ".left", ".right")
WHITENED_MOMENTUM = 0.8


def create_optimizers(trainer: nn.Module, run_config: RunConfig, dtype: torch.dtype) -> list[Optimizer]:
    """Create AdamW, and then Muon in `dtype` if it has any of `trainer`'s parameters.

    Checkpoints key optimizer state by index, so the order of groups and parameters is part of their format.
    """
    groups: dict[object, dict[str, Any]] = {}
    for name, parameter in trainer.named_parameters():
        if name == "student.visual.head" and run_config.shape.vision.identity_head:
            parameter.requires_grad_(False)
            continue
        options = _choose_group_options(name, parameter, run_config)
        group_key = name if options["relative_lr"] else tuple(options.values())  # a relative rate is per tensor
        groups.setdefault(group_key, options | {"params": []})["params"].append(parameter)
    adamw_groups = [group for group in groups.values() if not group["by_muon"]]
    muon_groups = [group for group in groups.values() if group["by_muon"]]
    settings = run_config.settings
    adamw = FusedAdamW(adamw_groups, settings.betas, settings.eps)
    return [adamw, Muon(muon_groups, dtype)] if muon_groups else [adamw]


def _choose_group_options(name: str, parameter: Tensor, run_config: RunConfig) -> dict[str, Any]:
    """Choose the optimizer, peak learning rate and weight decay of the trainer's `parameter`, by its `name`.

    With `--optimiser muon`, Muon takes the block matrices that were not inherited. With `whitened`, it also takes an
    inherited tower's linear weights. AdamW takes the rest. Only matrices decay, except whitened ones, which would
    forget their teacher.
    """
    settings = run_config.settings
    if run_config.shape.text and name.startswith("student.text."):
        is_inherited_tower = run_config.shape.text.inherited
        lr = settings.text_lr or settings.lr
    else:
        is_inherited_tower = run_config.shape.vision.inherited
        lr = settings.lr
    is_per_loop = name.endswith((".norms", ".gates"))
    is_matrix = parameter.ndim > 1 and not is_per_loop and not name.endswith("_biases")
    is_inherited = is_inherited_tower and name.startswith(("student.visual.", "student.text."))
    is_whitened = settings.optimiser == "whitened" and is_inherited and name.endswith(LINEAR_WEIGHT_SUFFIXES)
    is_new_block_matrix = is_matrix and ".blocks." in name and not is_inherited_tower
    options: dict[str, Any] = {
        "by_muon": is_whitened or (is_new_block_matrix and settings.optimiser != "adamw"),
        "peak_lr": lr * INHERITED_NORM_LR_MULTIPLIER if is_per_loop and is_inherited_tower else lr,
        "weight_decay": settings.weight_decay if is_matrix and not is_whitened else 0.0,
        "relative_lr": None,
    }
    if is_whitened:
        options["momentum"] = WHITENED_MOMENTUM
    if is_inherited and settings.relative_lr:
        adamw_fraction = GATE_LR_FRACTION if name.endswith(".gates") else ADAMW_LR_FRACTION
        options["relative_lr"] = settings.relative_lr * (1 if is_whitened else adamw_fraction)
    return options


class OptimizerChain:
    """`adamw` and `muon` as one optimizer, so that GradScaler skips an overflowing step for both."""

    def __init__(self, adamw: Optimizer, muon: Muon) -> None:
        self.adamw = adamw
        self.muon = muon

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return _list_param_groups([self.adamw, self.muon])

    def step(self) -> None:
        device = self.param_groups[0]["params"][0].device
        run_concurrently([self.adamw.step, *self.muon.list_updates()], device)


def chain_optimizers(optimizers: list[Any]) -> Optimizer | OptimizerChain:
    """Return `optimizers` as one. Fused AdamW alone stays unwrapped, since it skips a step without synchronizing."""
    return optimizers[0] if len(optimizers) == 1 else OptimizerChain(*optimizers)


def _list_param_groups(optimizers: list[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def compute_lr_factor(step: int, settings: ResolvedRecipe) -> float:
    """Return the fraction of the peak learning rate for the update from `step` to `step + 1`."""
    if step < settings.warmup_steps:
        return (step + 1) / settings.warmup_steps
    progress = (step - settings.warmup_steps) / max(settings.steps - settings.warmup_steps, 1)
    factors = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}
    return factors[settings.schedule]


def set_relative_learning_rates(optimizers: list[Optimizer]) -> None:
    """Set the `peak_lr` of each group that has a `relative_lr` in proportion to its tensor's current RMS.

    Inherited tensors differ a hundredfold in RMS. A tensor of zeros keeps its absolute rate.
    """
    for group in _list_param_groups(optimizers):
        if group["relative_lr"]:
            (weight,) = group["params"]
            rms = weight.detach().square().mean().sqrt().item()
            group["peak_lr"] = group["relative_lr"] * rms or group["peak_lr"]


class LearningRates:
    """Every group's learning rate as a view of one device tensor, which a captured CUDA graph reads at each replay."""

    def __init__(self, optimizers: list[Optimizer], device: torch.device) -> None:
        self.optimizers = optimizers
        self.device = device
        self.load_peak_rates()

    def load_peak_rates(self) -> None:
        """Read each group's `peak_lr`. Call this after they change, and before a graph is captured."""
        groups = _list_param_groups(self.optimizers)
        self.peak_rates = torch.tensor([group["peak_lr"] for group in groups], device=self.device)
        self.current_rates = self.peak_rates.clone()
        for group, learning_rate in zip(groups, self.current_rates, strict=True):
            group["lr"] = learning_rate

    def scale_rates(self, factor: float) -> None:
        """Set every learning rate to `factor` times its peak, in place."""
        self.current_rates.copy_(self.peak_rates * factor)


def set_preconditioners(optimizers: list[Optimizer], preconditioners: Mapping[Tensor, Tensor]) -> None:
    """Store each weight's entry of `preconditioners` in the state of Muon, the last of `optimizers`."""
    for weight, preconditioner in preconditioners.items():
        optimizers[-1].state[weight]["whitening"] = preconditioner
