"""`sweep`: train every combination of loss presets, students, recipe keys and seeds, and summarize over the seeds."""

from collections import ChainMap
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import product
from typing import Annotated, Any

from pydantic import BeforeValidator

from loopclip.bank.store.reader import open_bank
from loopclip.distill.config.recipe import Recipe
from loopclip.distill.train.job import Job, prepare_job
from loopclip.distill.train.request import DistillRequest, ResolvedRequest, TrainOptions
from loopclip.distill.train.train import TrainingDivergedError, execute_job
from loopclip.ledgers.query import load_ledgers
from loopclip.ledgers.summary import summarize_seed_groups
from loopclip.runtime.config import NameOrPath, OneOrMany, ensure_list, expand_config_to_kwargs, validate_config
from loopclip.runtime.console import log_info
from loopclip.runtime.distributed import launch_distributed
from loopclip.runtime.errors import UserError
from loopclip.runtime.sql import Row

SWEEPABLE_KEYS = ("recipe", *Recipe.model_fields)


def _wrap_single_loss(losses: Any) -> Any:
    return [losses] if isinstance(losses, dict) else losses


class SweepRequest(TrainOptions):
    """The keywords of `sweep`."""

    bank: NameOrPath | None = None
    arms: OneOrMany[str] = []  # noqa: RUF012
    losses: Annotated[OneOrMany[str | dict[str, float]], BeforeValidator(_wrap_single_loss)] = []  # noqa: RUF012
    students: OneOrMany[str] = []  # noqa: RUF012
    seeds: OneOrMany[int] = [0, 1]  # noqa: RUF012
    vary: dict[str, OneOrMany[Any]] = {}  # noqa: RUF012


@launch_distributed
@expand_config_to_kwargs(SweepRequest)
def sweep(request: SweepRequest) -> list[Row]:
    """Train every combination that is not done yet, and return each one's mean and spread over `seeds`.

    `vary` gives any recipe key several values, as in {"speedup": [4, 16]}, and each row has a column for that key.
    Other keywords are those of `distill`. Without `arms`, `losses` or `students`, the recipe's value is used.
    """
    shared_options = {key: getattr(request, key) for key in request.model_fields_set & TrainOptions.model_fields.keys()}
    combinations = _expand_combinations(request, shared_options)
    shared_options["bank"] = open_bank(request.bank, request.home).root
    seeds = list(dict.fromkeys(ensure_list(request.seeds))) or [0]
    # Validate and plan every run first, so that an error in the last one is reported before any training.
    for combination in combinations:
        ResolvedRequest.from_options(validate_config(DistillRequest, shared_options | combination))
    seed_groups = [_prepare_seed_group(shared_options | combination, seeds) for combination in combinations]
    seed_groups = list({group[0].name: group for group in seed_groups}.values())  # 4 and 4.0 name the same run
    jobs = [job for group in seed_groups for job in group]
    for job_number, job in enumerate(jobs, 1):
        log_info(f"Sweep: run {job_number} of {len(jobs)}.")
        try:
            execute_job(job)
        except TrainingDivergedError as error:
            log_info(str(error))
    varied_keys = get_varied_keys(request.vary)
    return [row for group in seed_groups for row in _summarize_seed_group(group, varied_keys)]


def get_varied_keys(vary: Iterable[str]) -> list[str]:
    """Return the columns that `vary` adds to a sweep's rows. Every row already names its loss and its student."""
    return [key for key in vary if key not in ("arm", "loss", "student")]


def _expand_combinations(request: SweepRequest, shared_options: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the options of each point in `request`'s grid. No key of `shared_options` may be varied."""
    axes = [
        _list_axis_values("arm", request.arms) + _list_axis_values("loss", request.losses),
        _list_axis_values("student", request.students),
    ]
    fixed_keys = shared_options.keys() | {key for axis in axes for point in axis for key in point}
    for key, values in request.vary.items():
        if key not in SWEEPABLE_KEYS:
            suggestion = "".join(f" Did you mean {name}?" for name in get_close_matches(key, SWEEPABLE_KEYS, n=1))
            hint = " Give seeds as --seeds." if key.startswith("seed") else suggestion
            raise UserError(f"{key!r} cannot be varied, because it is not a recipe key (docs/recipes.md).{hint}")
        if key in fixed_keys:
            raise UserError(f"{key} is both set and varied. Give all its values in one option.")
        if not values:
            raise UserError(f"{key} is varied over no values. Give some, as in --vary speedup=4,16.")
        axes.append(_list_axis_values(key, values))
    return [dict(ChainMap(*points)) for points in product(*filter(None, axes))]


def _list_axis_values(key: str, values: Any) -> list[dict[str, Any]]:
    return [{key: value} for value in ensure_list(values)]


def _prepare_seed_group(options: dict[str, Any], seeds: list[int]) -> list[Job]:
    """Return a job with these `options` for each of `seeds`."""
    first_job = prepare_job(validate_config(DistillRequest, options | {"seed": seeds[0]}))
    if ResolvedRequest.from_options(first_job.request).recipe.minutes:
        # All seeds take the first one's budget, or they could not be averaged.
        run_config = first_job.run_config
        options = options | {"minutes": None, "steps": run_config.steps, "batch_size": run_config.batch_size}
    return [first_job, *(prepare_job(validate_config(DistillRequest, options | {"seed": seed})) for seed in seeds[1:])]


def _summarize_seed_group(jobs: list[Job], varied_keys: list[str]) -> list[Row]:
    """Summarize the ledgers of `jobs`, with a column for each of `varied_keys`."""
    request = jobs[0].request  # under --minutes, only the first seed's request has the user's values
    varied_values = {key: str(request.recipe) if key == "recipe" else getattr(request, key) for key in varied_keys}
    leading_columns = {"arm": None, "student": None} | varied_values  # fixes the column order
    with load_ledgers([job.ledger_path for job in jobs]) as connection:
        return [leading_columns | row | varied_values for row in summarize_seed_groups(connection)]
