"""Two baselines for a faster teacher, each with a fitted head: python -m benchmarks.plain --speedup 4 --dataset NAME

One lowers the teacher's resolution, and one truncates its depth. Where no size meets a budget exactly, they get the
next one above it. Their head reads the mean token too, since the teacher's own pooling suits only its last block.
"""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from typer import BadParameter, Option, run

from loopclip.bank.store.manifest import HOLDOUT, TRAIN
from loopclip.bank.store.reader import Bank, open_bank
from loopclip.bank.teachers.loading import load_bank_teacher
from loopclip.distill.init.initialize import TRIAL_IMAGE_COUNT, resample_position_embeddings
from loopclip.distill.init.least_squares import fit_ridge_gcv
from loopclip.evals.embedder import Embedder
from loopclip.evals.harness import EvalSet
from loopclip.evals.metrics import to_normalized_tensor
from loopclip.models.config import LoopSchedule, VisionConfig
from loopclip.models.towers import VisionTower
from loopclip.runtime.cli_options import HomeOption
from loopclip.runtime.console import print_rows
from loopclip.runtime.device import DeviceContext, create_device_context
from loopclip.runtime.seeding import sample_rows

METRICS = ("zero_shot", "i2t_r1", "t2i_r1", "centred_cos")


def iterate_resolutions(config: VisionConfig) -> Iterator[VisionConfig]:
    for size in range(config.patch_size, config.preprocess.size + 1, config.patch_size):
        yield config.with_image_size(size)


def iterate_depths(config: VisionConfig) -> Iterator[VisionConfig]:
    for depth in range(1, config.layout.depth + 1):
        yield config.model_copy(update={"layout": LoopSchedule.parse(f"{depth}b1i")})


def copy_teacher(config: VisionConfig, teacher: VisionTower, bank: Bank, device_context: DeviceContext) -> VisionTower:
    """Copy `teacher` at the depth and resolution of `config`, with the positions that a student would get."""
    tower = VisionTower(teacher.config.model_copy(update={"layout": config.layout}), teacher.head.shape[1], None)
    tower.load_state_dict({name: teacher.state_dict()[name] for name in tower.state_dict()})
    tower.set_device_and_dtype(device_context.device, device_context.dtype).freeze_for_inference()
    rows = sample_rows(bank.get_split_rows(TRAIN), TRIAL_IMAGE_COUNT, 0)
    images = torch.cat(list(Embedder(None, config.preprocess, device_context).iterate_image_batches(bank, rows)))
    resample_position_embeddings(tower, images, to_normalized_tensor(bank.read_features("pooled", rows)))
    return tower


def compute_head_inputs(tower: VisionTower, bank: Bank, rows: np.ndarray, device_context: DeviceContext) -> Tensor:
    """Return, for each of `rows`, the pooled embedding, the mean token and a constant."""
    batches = []
    for images in Embedder(None, tower.config.preprocess, device_context).iterate_image_batches(bank, rows):
        tokens = tower.forward_intermediates(images)[-1]
        pooled = F.normalize(tower.pool_and_project(tokens, images))
        mean_token = F.normalize(tower.norm(tokens).mean(1))
        batches.append(torch.cat([pooled, mean_token], 1).cpu().double())
    return F.pad(torch.cat(batches), (0, 1), value=1)


def main(
    speedup: Annotated[list[float], Option(help="A budget, as for distill. Repeatable.")],
    bank_name: Annotated[str | None, Option("--bank")] = None,
    dataset: str = HOLDOUT,
    home: HomeOption = None,
) -> None:
    torch.set_grad_enabled(False)
    bank = open_bank(bank_name, home)
    device_context = create_device_context()
    teacher = load_bank_teacher(bank).convert_towers().vision
    if teacher is None:
        raise BadParameter(f"{bank.teacher.name} is of no known family.")
    eval_set = EvalSet(bank, dataset)
    training_rows = bank.get_split_rows(TRAIN)
    targets = to_normalized_tensor(bank.read_features("pooled", training_rows)).double()
    embed_dim = teacher.head.shape[1]
    result_rows = []
    for factor in speedup:
        min_gmacs = teacher.config.count_gmacs(embed_dim) / factor
        for configs in (iterate_resolutions(teacher.config), iterate_depths(teacher.config)):
            config = next(config for config in configs if config.count_gmacs(embed_dim) >= min_gmacs)
            tower = copy_teacher(config, teacher, bank, device_context)
            head = fit_ridge_gcv(compute_head_inputs(tower, bank, training_rows, device_context), targets)
            embeddings = F.normalize(compute_head_inputs(tower, bank, eval_set.rows, device_context) @ head).float()
            scores = eval_set.score(eval_set.teacher._replace(images=embeddings))
            size = {"blocks": config.layout.depth, "image_size": config.preprocess.size}
            metrics = {name: scores[name] for name in METRICS}
            result_rows.append({"speedup": factor, **size, "gmacs": config.count_gmacs(embed_dim), **metrics})
    print_rows(result_rows)


if __name__ == "__main__":
    run(main)
