"""The entry points of training: `distill` trains a student, and `run` builds its bank first."""

from collections.abc import Mapping

from pydantic import SkipValidation

from loopclip.bank.sources import SourceOptions
from loopclip.bank.write.build import build_bank
from loopclip.distill.pipeline.target import is_target_run, resolve_target_request, train_to_target
from loopclip.distill.train.decontamination import read_queries
from loopclip.distill.train.request import DistillRequest, ResolvedRequest, TargetOptions, TrainOptions
from loopclip.distill.train.train import RunResult, train_run
from loopclip.evals.report import write_report
from loopclip.runtime.config import NameOrPath, expand_config_to_kwargs, validate_config
from loopclip.runtime.console import log_info
from loopclip.runtime.distributed import launch_distributed
from loopclip.runtime.errors import UserError
from loopclip.runtime.parallel import get_rank_and_world_size
from loopclip.runtime.workspace import PathLike

SHARED_OPTIONS = {"device", "devices", "precision", "home"}  # `run` passes these to `build_bank` and to `distill`


@launch_distributed
@expand_config_to_kwargs(DistillRequest)
def distill(request: DistillRequest) -> RunResult:
    """Train a student from a bank, score it and append its ledger.

    A keyword that is left out keeps the recipe's value. With `min_retention` or `max_latency_ms`, this trains ever
    smaller students and returns the one that meets that target. Repeating a call resumes an interrupted run, or
    returns the finished one, and so does a call with `name` alone.
    """
    return train_to_target(request) if is_target_run(request) else train_run(request)


class PipelineRequest(TargetOptions, TrainOptions, arbitrary_types_allowed=True):
    """The keywords of `run`."""

    teacher: str
    weights: NameOrPath | None = None
    data: SkipValidation[PathLike | list[PathLike] | None] = None
    texts: SkipValidation[PathLike | list[PathLike] | None] = None
    evals: SkipValidation[Mapping[str, PathLike] | None] = None
    views: int | None = None
    layers: str | list[int] | None = None
    tokens: str | None = None
    limit: int | None = None
    group_by: str | None = None
    options: SkipValidation[SourceOptions | None] = None
    seed: int = 0
    name: str | None = None


@expand_config_to_kwargs(PipelineRequest)
def run(request: PipelineRequest) -> RunResult:
    """Call `build_bank`, `distill` and `write_report` in turn. The keywords are those of the first two."""
    options = {key: getattr(request, key) for key in request.model_fields_set}
    distill_options = {key: value for key, value in options.items() if key in DistillRequest.model_fields}
    bank_options = {key: value for key, value in options.items() if key in SHARED_OPTIONS or key not in distill_options}
    # Validate the training options first, since building the bank can take hours.
    ResolvedRequest.from_options(request, request.seed)
    if request.has_target:
        resolve_target_request(validate_config(DistillRequest, distill_options))
    read_queries(request.queries)
    result = distill(bank=build_bank(repair=False, **bank_options), **distill_options)
    rank, _ = get_rank_and_world_size()
    if rank == 0:
        try:
            log_info(f"The report is {write_report(home=request.home)}")
        except UserError as error:  # the run has finished, and the caller must still get its scores
            log_info(f"The report was not written. To write it, run `loopclip report`. {error}")
    return result
