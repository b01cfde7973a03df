"""From a request to a job: an existing run to resume, or a new run with its config."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from loopclip.bank.query import select_training_rows
from loopclip.bank.store.manifest import is_bank_directory
from loopclip.bank.store.reader import Bank, BankTexts, open_bank
from loopclip.distill.config.run_config import RunConfig
from loopclip.distill.runs.checkpoint import (
    has_run_revision,
    load_run_config,
    load_training_rows,
    load_training_texts,
    open_run_bank,
)
from loopclip.distill.runs.layout import CONFIG_FILENAME, QUERIES_FILENAME, WEIGHTS_FILENAME
from loopclip.distill.runs.saved_run import SavedRun
from loopclip.distill.train.decontamination import read_queries, select_training_texts
from loopclip.distill.train.planner import RunConfigResolver, estimate_micro_batch_size
from loopclip.distill.train.request import DistillRequest, ResolvedRequest
from loopclip.distill.train.time_budget import fit_steps_to_deadline
from loopclip.ledgers.writer import read_ledger_rows
from loopclip.runtime.console import log_info
from loopclip.runtime.device import DeviceContext, create_device_context
from loopclip.runtime.errors import UserError
from loopclip.runtime.workspace import Workspace


@dataclass(kw_only=True)
class Job:
    """A validated request with its run config, data and device, ready to train."""

    name: str
    request: DistillRequest
    run_config: RunConfig
    bank: Bank
    rows: np.ndarray  # the bank rows to train on
    texts: BankTexts  # the unpaired texts to train on
    device_context: DeviceContext
    hf_tokenizer: str = ""  # the name or path from which a new run copies its Hugging Face tokenizer
    initial_state_dict: dict[str, Tensor] | None = None  # set if --minutes has already initialized the student
    planning_seconds: float = 0.0
    parent: SavedRun | None = None  # the run that --init names
    queries: tuple[str, ...] = ()

    @property
    def run_directory(self) -> Path:
        return Workspace(self.request.home).get_run_directory(self.name)

    @property
    def ledger_path(self) -> Path:
        return Workspace(self.request.home).get_ledger_path(self.name)


def prepare_job(request: DistillRequest, pinned_bank: Bank | None = None) -> Job:
    """Validate `request`, and return the job that resumes its run or starts it.

    A new run trains on `pinned_bank`, if it is given, and not on the latest revision of the request's bank.
    """
    start_time = time.monotonic()
    workspace = Workspace(request.home)
    resolved_request = ResolvedRequest.from_options(request, request.seed)
    parent = resolved_request.parent
    queries = read_queries(request.queries)
    if parent and not queries:
        queries = _load_stored_queries(parent.run_directory)

    if request.name:
        run_directory: Path | None = workspace.get_run_directory(request.name)
    else:
        run_directory = _find_unfinished_run(request, resolved_request)
    if run_directory is None or not (run_directory / CONFIG_FILENAME).exists():
        bank = pinned_bank or open_bank(request.bank, request.home)
        if run_directory is None:
            default_name = resolved_request.get_run_name(bank.name, bank.content_hash)
            run_directory = workspace.get_run_directory(workspace.get_available_run_name(default_name))

    ledger_path = workspace.get_ledger_path(run_directory.name)
    if (run_directory / CONFIG_FILENAME).exists():
        job = _create_resumed_job(run_directory, request, resolved_request)
        if request.queries is None:
            queries = _load_stored_queries(run_directory)
    elif ledger_path.exists():
        raise UserError(f"The name {run_directory.name} stays with the ledger {ledger_path}. Use another --name.")
    else:
        job = _create_new_job(run_directory.name, request, resolved_request, bank, queries, start_time)

    batch_size = job.run_config.batch_size
    world_size = job.device_context.distributed.world_size
    if batch_size < world_size:
        raise UserError(f"A batch of {batch_size} cannot feed {world_size} processes. Lower --devices.")
    job.planning_seconds = time.monotonic() - start_time
    job.parent = parent
    job.queries = queries
    return job


def _load_stored_queries(run_directory: Path) -> tuple[str, ...]:
    path = run_directory / QUERIES_FILENAME
    return read_queries(path) if path.exists() else ()


def _find_unfinished_run(request: DistillRequest, resolved_request: ResolvedRequest) -> Path | None:
    """Return the directory of an unfinished run of `request`, even if its bank has grown or is no longer the newest."""
    workspace = Workspace(request.home)
    requested_bank = None if request.bank is None else open_bank(request.bank, request.home)
    for config_path in sorted(workspace.runs_directory.glob(f"*-s{resolved_request.seed}-??????*/{CONFIG_FILENAME}")):
        run_directory = config_path.parent
        if (run_directory / WEIGHTS_FILENAME).exists():
            continue
        if any(row["kind"] == "end" for row in read_ledger_rows(workspace.get_ledger_path(run_directory.name))):
            continue
        run_config = load_run_config(run_directory)
        default_name = resolved_request.get_run_name(run_config.bank, run_config.bank_identity)
        if run_directory.name != workspace.get_available_run_name(default_name):
            continue
        bank_directory = requested_bank.root if requested_bank else workspace.get_bank_directory(run_config.bank)
        if is_bank_directory(bank_directory) and has_run_revision(bank_directory, run_config):
            return run_directory
    return None


def _create_resumed_job(run_directory: Path, request: DistillRequest, resolved_request: ResolvedRequest) -> Job:
    """Return the job of the run in `run_directory`. Only its micro-batch size is derived again."""
    name = run_directory.name
    run_config = load_run_config(run_directory)
    request_hash = resolved_request.compute_request_hash(run_config.bank_identity)
    if not request.has_only_run_name and run_config.request != request_hash:
        raise UserError(
            f"The name {name} belongs to a run with other settings. Use another --name, "
            f"or continue that run with `loopclip distill --name {name}` alone."
        )
    if request.bank is not None and not has_run_revision(open_bank(request.bank, request.home).root, run_config):
        raise UserError(f"The name {name} belongs to a run on another bank, {run_config.bank}. Use another --name.")
    bank = open_run_bank(run_config, request.bank, request.home)
    device_context = create_device_context(request.device, run_config.settings.precision, distributed=True)
    largest_config = run_config.split_stages()[0].shape
    micro_batch_size = resolved_request.recipe.micro_batch or estimate_micro_batch_size(
        largest_config, run_config.batch_size, device_context
    )
    return Job(
        name=name,
        request=request,
        run_config=run_config.with_settings(micro_batch=micro_batch_size),
        bank=bank,
        rows=load_training_rows(run_directory, run_config, bank),
        texts=load_training_texts(run_directory, run_config, bank),
        device_context=device_context,
    )


def _create_new_job(
    name: str,
    request: DistillRequest,
    resolved_request: ResolvedRequest,
    bank: Bank,
    queries: tuple[str, ...],
    start_time: float,
) -> Job:
    """Return the job of a new run. --minutes counts from `start_time`, a value of time.monotonic()."""
    recipe = resolved_request.recipe
    device_context = create_device_context(request.device, recipe.precision, distributed=True)
    rows = select_training_rows(bank, recipe.where)
    if recipe.where:  # the condition may call random(), and all ranks need the same rows
        rows = device_context.distributed.broadcast_object(rows)
    texts = select_training_texts(resolved_request, bank, rows, queries)
    resolver = RunConfigResolver(resolved_request, bank, rows, texts, device_context)
    initial_state_dict = None
    if recipe.minutes:
        deadline = start_time + 60 * recipe.minutes
        run_config, initial_state_dict = fit_steps_to_deadline(deadline, resolver, request.workers)
        flags = f"--steps {run_config.steps} --batch-size {run_config.batch_size}"
        log_info(f"{recipe.minutes:g} minutes hold {run_config.steps:,} steps here. {flags} repeats this run.")
    else:
        run_config = resolver.resolve_config()
    return Job(
        name=name,
        request=request,
        run_config=run_config,
        bank=bank,
        rows=rows,
        texts=texts,
        device_context=device_context,
        hf_tokenizer=recipe.tokenizer.removeprefix("hf:"),
        initial_state_dict=initial_state_dict,
    )
