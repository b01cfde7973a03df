"""--min-retention and --max-latency-ms: train ever smaller students, and keep the one that meets the target.

Each stage is an ordinary run. The target's own run directory holds frontier.json, and at the end also the files of
the selected stage.
"""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from loopclip.bank.store.reader import Bank, BankTexts, open_bank
from loopclip.distill.config.architecture import FROZEN, MINI
from loopclip.distill.config.recipe import Recipe, list_built_in_recipes
from loopclip.distill.pipeline.frontier import Frontier, FrontierStage
from loopclip.distill.pipeline.retention import Retention, compute_retention
from loopclip.distill.pipeline.stage_planning import plan_stages
from loopclip.distill.runs.checkpoint import load_run_config
from loopclip.distill.runs.layout import CONFIG_FILENAME, FRONTIER_FILENAME, QUERIES_FILENAME, is_unfinished_target
from loopclip.distill.runs.saved_run import SavedRun
from loopclip.distill.train.decontamination import read_queries
from loopclip.distill.train.job import Job, prepare_job
from loopclip.distill.train.recorder import create_evaluator
from loopclip.distill.train.request import DistillRequest, ResolvedRequest, TargetOptions, format_flag
from loopclip.distill.train.train import RunResult, execute_job, load_run_result
from loopclip.ledgers.writer import read_ledger_rows
from loopclip.runtime.config import validate_config
from loopclip.runtime.console import log_info
from loopclip.runtime.device import create_device_context
from loopclip.runtime.distributed import DistributedContext
from loopclip.runtime.errors import UserError
from loopclip.runtime.seeding import hash_json
from loopclip.runtime.workspace import Workspace, acquire_write_lock, link_or_copy, write_text_atomically

# The keywords that change no result, and that a resumed run takes from the new command.
RUNTIME_KEYS = {"device", "devices", "workers", "tensorboard", "home", "micro_batch"}
FIXED_SIZE_KEYS = ("width", "heads", "neurons", "patch_size", "image_size", "embed_dim", "init", "inherit_from")


def is_target_run(request: DistillRequest) -> bool:
    """Return whether `request` has a target, or names a run that has one."""
    if request.has_target or request.name is None:
        return request.has_target
    return (Workspace(request.home).get_run_directory(request.name) / FRONTIER_FILENAME).exists()


def train_to_target(request: DistillRequest) -> RunResult:
    """Train the remaining stages of `request`'s run, and return the selected student with the frontier."""
    workspace = Workspace(request.home)
    distributed = create_device_context(request.device, distributed=True).distributed
    run_name = distributed.broadcast_object(request.name or _choose_run_name(request))
    run_directory = workspace.get_run_directory(run_name)
    with acquire_write_lock(run_directory) if distributed.is_main_process else nullcontext():
        frontier, is_finished = distributed.broadcast_object(
            _open_frontier(request, run_directory) if distributed.is_main_process else None
        )
        while stage := frontier.find_next_stage():
            frontier = _train_stage(request, frontier, stage, run_directory, distributed)
        result = None
        if distributed.is_main_process:
            if is_finished:
                log_info(f"The run {run_name}, on the bank {frontier.bank}, is already done.")
            else:
                _save_selected_stage(frontier, run_name, workspace)
            result = load_run_result(run_name, workspace)
            result = replace(result, frontier=frontier.build_table(), verdict=frontier.format_verdict(run_name))
    return distributed.broadcast_object(result)


def resolve_target_request(request: DistillRequest) -> ResolvedRequest:
    """Merge `request` with its recipe. Raises UserError if a setting fixes what the target chooses."""
    resolved_request = ResolvedRequest.from_options(request, request.seed)
    recipe = resolved_request.recipe
    is_text_only = recipe.student == FROZEN
    fixed_keys = [key for key in FIXED_SIZE_KEYS if getattr(recipe, key)]
    fixed_keys += request.model_fields_set & {"eval_subset", "text_speedup" if is_text_only else "speedup"}
    if is_text_only and recipe.text_width:
        fixed_keys.append("text_width")
    if recipe.student == MINI:
        fixed_keys.append("student")
    if fixed_keys:
        raise UserError(
            f"--min-retention and --max-latency-ms choose the student's size and how it is scored, so "
            f"{format_flag(min(fixed_keys))} cannot apply. Leave it out of the flags and the recipe."
        )
    return resolved_request


def _compute_request_hash(request: DistillRequest, bank_hash: str) -> str:
    recipe_hash = resolve_target_request(request).compute_request_hash(bank_hash)
    return hash_json(recipe_hash, request.min_retention, request.max_latency_ms)


def _get_default_stage_prefix(request: DistillRequest, bank_name: str, bank_hash: str) -> str:
    """Return a name that does not depend on the target, so that a run with another target reuses the stages."""
    return resolve_target_request(request).get_run_name(bank_name, hash_json(bank_hash, read_queries(request.queries)))


def _get_default_run_name(request: DistillRequest, bank_name: str, bank_hash: str) -> str:
    limits = {"retention": request.min_retention, "ms": request.max_latency_ms}
    suffix = "".join(f"-{unit}{limit:g}" for unit, limit in limits.items() if limit)
    name = _get_default_stage_prefix(request, bank_name, bank_hash) + suffix
    return Workspace(request.home).get_available_run_name(name)


def _choose_run_name(request: DistillRequest) -> str:
    """Name an unfinished run of `request`, even if its bank has grown or is no longer the newest, or else a new run."""
    bank = open_bank(request.bank, request.home)
    for path in sorted(Workspace(request.home).runs_directory.glob(f"*/{FRONTIER_FILENAME}")):
        if not is_unfinished_target(path.parent):
            continue
        frontier = Frontier.load(path.parent)
        is_same_bank = request.bank is None or bank.name == frontier.bank
        if is_same_bank and path.parent.name == _get_default_run_name(request, frontier.bank, frontier.bank_identity):
            return path.parent.name
    return _get_default_run_name(request, bank.name, bank.content_hash)


def _open_frontier(request: DistillRequest, run_directory: Path) -> tuple[Frontier, bool]:
    """Load or create the frontier of `request` in `run_directory`. Also return whether that run has finished."""
    name = run_directory.name
    has_config = (run_directory / CONFIG_FILENAME).exists()
    if (run_directory / FRONTIER_FILENAME).exists():
        frontier = Frontier.load(run_directory)
        if request.bank is not None:
            _open_frontier_bank(request, frontier)
        if request.has_only_run_name or frontier.request == _compute_request_hash(request, frontier.bank_identity):
            return frontier, has_config
    elif not has_config:
        ledger_path = Workspace(request.home).get_ledger_path(name)
        if ledger_path.exists():
            raise UserError(f"The name {name} stays with the ledger {ledger_path}. Use another --name.")
        return _create_frontier(request, run_directory), False
    raise UserError(
        f"The name {name} belongs to a run with other settings. Use another --name, "
        f"or continue that run with `loopclip distill --name {name}` alone."
    )


def _create_frontier(request: DistillRequest, run_directory: Path) -> Frontier:
    """Plan the stages of `request`, and write them and its queries to `run_directory`."""
    recipe = resolve_target_request(request).recipe
    queries = read_queries(request.queries)
    bank = open_bank(request.bank, request.home)
    has_holdout_texts = recipe.student == FROZEN and BankTexts.from_text_files(bank, held_out=True)
    if request.min_retention and not (bank.eval_splits or has_holdout_texts):
        raise UserError(f"--min-retention needs data to score, and {bank.name} has none. Use `bank add --eval`.")
    stage_prefix = request.name or _get_default_stage_prefix(request, bank.name, bank.content_hash)
    options = request.model_dump(
        mode="json", include=request.model_fields_set & set(Recipe.model_fields) - RUNTIME_KEYS
    )
    is_built_in = str(request.recipe) in list_built_in_recipes()
    options["recipe"] = str(request.recipe if is_built_in else Path(request.recipe).resolve())
    frontier = Frontier(
        request=_compute_request_hash(request, bank.content_hash),
        options=options | {"seed": request.seed},
        bank=bank.name,
        bank_revision=bank.revision_number,
        bank_identity=bank.content_hash,
        min_retention=request.min_retention,
        max_latency_ms=request.max_latency_ms,
        stages=tuple(plan_stages(recipe, bank, stage_prefix, Workspace(request.home))),
    )
    (run_directory / QUERIES_FILENAME).unlink(missing_ok=True)  # from a rejected request
    if queries:
        write_text_atomically(run_directory / QUERIES_FILENAME, "\n".join(queries) + "\n")
    return frontier


def _open_frontier_bank(request: DistillRequest, frontier: Frontier) -> Bank:
    """Open the bank revision that `frontier` pins, so that all stages have the same data."""
    bank = open_bank(request.bank or frontier.bank, request.home)
    if bank.revision_number > frontier.bank_revision:
        bank = open_bank(bank.root, request.home, frontier.bank_revision)
    if bank.content_hash != frontier.bank_identity:
        raise UserError(f"{bank.root} is not the bank {frontier.bank} that this run began on. Give that one as --bank.")
    return bank


def _train_stage(
    request: DistillRequest,
    frontier: Frontier,
    stage: FrontierStage,
    run_directory: Path,
    distributed: DistributedContext,
) -> Frontier:
    """Train and score `stage`, or finish doing so. Return the updated `frontier`, which is saved in `run_directory`."""
    bank = _open_frontier_bank(request, frontier)
    options: dict[str, Any] = {key: getattr(request, key) for key in request.model_fields_set & RUNTIME_KEYS}
    options |= frontier.options
    stored_request = validate_config(
        DistillRequest, options | frontier.model_dump(include=set(TargetOptions.model_fields))
    )
    if _compute_request_hash(stored_request, frontier.bank_identity) != frontier.request:
        raise UserError(f"The recipe {options['recipe']} has changed since {run_directory.name} began. Restore it.")
    options |= stage.options | {"name": stage.run, "bank": bank.root, "eval_subset": "report"}
    if (run_directory / QUERIES_FILENAME).exists():
        options["queries"] = run_directory / QUERIES_FILENAME
    log_info(f"Stage {len(frontier.scored_stages) + 1} of at most {len(frontier.stages)}.")
    job = prepare_job(validate_config(DistillRequest, options), bank)
    if distributed.is_main_process:  # only now, so that a request that `prepare_job` rejects reserves no name
        frontier.save(run_directory)
    report = compute_retention(execute_job(job).scores, job.run_config.shape.frozen_vision)
    if distributed.is_main_process:
        frontier = frontier.with_scores(stage, _score_selection_subset(job), report)
        frontier.save(run_directory)
    return distributed.broadcast_object(frontier)


def _score_selection_subset(job: Job) -> Retention | None:
    """Return the retention of `job`'s finished student on the evaluation data that its ledger does not score."""
    student = SavedRun.find(job.run_directory, job.bank.root, job.request.home).load_student(job.device_context)
    evaluator = create_evaluator(replace(job, run_config=job.run_config.with_settings(eval_subset="selection")))
    with job.device_context.use_deterministic_algorithms(job.run_config.settings.deterministic):
        eval_rows, _ = evaluator.evaluate_student(student)
    retention = compute_retention(eval_rows, job.run_config.shape.frozen_vision)
    if retention:
        log_info(f"{job.name} keeps {retention.value:.0%} on the selection data ({retention.metric}).")
    return retention


def _save_selected_stage(frontier: Frontier, run_name: str, workspace: Workspace) -> None:
    """Make `run_name` a finished run, with the files and the ledger rows of `frontier`'s selected stage."""
    stage_name = frontier.select_stage().run
    stage_directory = SavedRun.find(stage_name, None, workspace.directory, require_finished=True).run_directory
    run_directory = workspace.get_run_directory(run_name)
    ignored_names = shutil.ignore_patterns(CONFIG_FILENAME, "tensorboard", ".*")
    shutil.copytree(
        stage_directory, run_directory, ignore=ignored_names, copy_function=link_or_copy, dirs_exist_ok=True
    )
    run_config = load_run_config(stage_directory)
    # With the stage's `setup`, a summary would take the two runs for two seeds.
    setup = hash_json(run_config.setup, frontier.min_retention, frontier.max_latency_ms)[:8]
    run_config = run_config.model_copy(update={"request": frontier.request, "setup": setup})
    lines = []
    for row in read_ledger_rows(workspace.get_ledger_path(stage_name)):
        config_column = {"config": run_config.model_dump(mode="json")} if row["kind"] == "start" else {}
        lines.append(json.dumps(row | run_config.get_ledger_identity(run_name) | config_column) + "\n")
    write_text_atomically(workspace.get_ledger_path(run_name), "".join(lines))
    # The config comes last, and marks the other files complete.
    write_text_atomically(run_directory / CONFIG_FILENAME, run_config.model_dump_json(indent=1))
