"""The commands of stage two: distill, sweep, eval and size. An option that is omitted keeps the recipe's value."""

import inspect
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Argument, Option, Typer

from loopclip.bank.cli import declare_source_options, parse_source_arguments
from loopclip.distill.config.recipe import OptimizerKeys, StudentKeys, TrainingKeys
from loopclip.ledgers.summary import NO_EVAL_IMAGES_MESSAGE, build_score_table, build_sweep_table, format_score_summary
from loopclip.runtime.cli_options import (
    BankOption,
    FormatOption,
    HomeOption,
    add_option_groups,
    build_option_group,
    declare_device_options,
    declare_distributed_options,
    drop_none_values,
)
from loopclip.runtime.console import PrintFormat, log_info, print_rows
from loopclip.runtime.errors import UserError
from loopclip.runtime.parallel import get_rank_and_world_size
from loopclip.runtime.sql import Row

if TYPE_CHECKING:
    from loopclip.distill.train.train import RunResult

LIST_TYPES = {int | None: list[int] | None, float | None: list[float] | None, str | None: list[str] | None}

app = Typer()


def declare_recipe_option(
    recipe: Annotated[
        str | None,
        Option(
            help="Start from this recipe: default, small, text, both, paper, mini or a TOML file. Default: default."
        ),
    ] = None,
) -> None: ...


def declare_target_options(
    min_retention: Annotated[
        float | None,
        Option(
            help="Find the fastest student that keeps this fraction of the teacher's scores, as in 0.9. Default: none.",
            rich_help_panel="Student",
        ),
    ] = None,
    max_latency_ms: Annotated[
        float | None,
        Option(
            help="Find the largest student that takes at most this time in onnxruntime here. Default: none.",
            rich_help_panel="Student",
        ),
    ] = None,
) -> None: ...


def declare_run_options(
    seed: Annotated[int | None, Option(help="Derive every random choice from this seed. Default: 0.")] = None,
    workers: Annotated[
        int | None,
        Option(help="Decode images with this many workers, which changes no result. Default: chosen for the machine."),
    ] = None,
    tensorboard: Annotated[bool | None, Option(help="Also log to runs/RUN/tensorboard. Default: off.")] = None,
) -> None: ...


def declare_queries_option(
    queries: Annotated[
        Path | None,
        Option(help="Compute text_overlap from these search texts, one per line. Default: captions or class prompts."),
    ] = None,
) -> None: ...


def make_options_repeatable(group: Callable[..., None]) -> Callable[..., None]:
    """Return a copy of the option `group` in which a repeated option keeps all its values, and not only the last."""
    parameters = []
    for parameter in inspect.signature(group).parameters.values():
        value_type, option = get_args(parameter.annotation)
        parameters.append(parameter.replace(annotation=Annotated[LIST_TYPES.get(value_type, value_type), option]))

    def declare_options() -> None: ...

    declare_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return declare_options


STUDENT_OPTIONS = (declare_recipe_option, build_option_group(StudentKeys, "Student"))
RECIPE_OPTIONS = (
    *STUDENT_OPTIONS,
    build_option_group(TrainingKeys, "Training"),
    build_option_group(OptimizerKeys, "Optimiser and schedule"),
)
RUN_OPTIONS: tuple[Callable[..., None], ...] = (
    declare_run_options,
    declare_queries_option,
    declare_device_options,
    declare_distributed_options,
)
DISTILL_OPTIONS: tuple[Callable[..., None], ...] = (declare_target_options, *RECIPE_OPTIONS, *RUN_OPTIONS)
SWEEP_OPTIONS = (*map(make_options_repeatable, RECIPE_OPTIONS), *RUN_OPTIONS)


def _split_list(text: str | None) -> list[str]:
    return (text or "").replace(",", " ").split()


def parse_integers(text: str | None, flag: str) -> list[int]:
    """Parse the non-negative integers in `text`, separated by commas or spaces. `flag` names the option in errors."""
    items = _split_list(text)
    if not all(item.isdecimal() for item in items):
        raise UserError(f"{flag} {text}: give non-negative integers separated by commas, as in 1,2,3.")
    return [int(item) for item in items]


def partition_sweep_options(
    options: dict[str, Any], vary: Sequence[str]
) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Partition a sweep's `options` into fixed and varied keys.

    A key is varied if its option is repeated, or if it occurs in `vary` as KEY=A,B.
    """
    varied = {key: values for key, values in options.items() if isinstance(values, list) and len(values) > 1}
    fixed = {key: value[0] if isinstance(value, list) else value for key, value in options.items() if key not in varied}
    for argument in vary:
        key, values = _parse_vary_argument(argument)
        varied[key] = [*varied.get(key, ()), *values]
    return fixed, varied


def _parse_vary_argument(argument: str) -> tuple[str, list[Any]]:
    """Parse `argument` as KEY=A,B, whose values stay strings for the recipe to convert, or as KEY=[TOML list]."""
    key, separator, values = (part.strip() for part in argument.partition("="))
    key = key.lstrip("-").replace("-", "_")
    if not separator:
        raise UserError(f"--vary {argument}: give a key and its values, as in --vary speedup=4,16.")
    if not values.startswith("["):
        return key, [value.strip() for value in values.split(",") if value.strip()]
    try:
        return key, tomllib.loads(f"values = {values}")["values"]
    except ValueError as error:
        raise UserError(f"--vary {argument}: write a TOML list, as in betas=[[0.9,0.98],[0.9,0.999]].") from error


def print_scores(rows: list[Row], print_format: PrintFormat, is_detailed: bool = False) -> None:
    """Print the evaluation `rows`. A table has every metric if `is_detailed`, and is followed by a summary."""
    if print_format != PrintFormat.table:
        print_rows(rows, print_format)
        return
    print_rows(build_score_table(rows, is_detailed), print_format)
    rank, _ = get_rank_and_world_size()
    if rank == 0:
        summaries = [format_score_summary(row) for row in rows] or [NO_EVAL_IMAGES_MESSAGE]
        print("", *summaries, sep="\n")


def print_run_result(result: "RunResult", print_format: PrintFormat) -> None:
    """Print `result`'s scores, frontier, verdict and advice. JSON and CSV have its frontier, or else its scores."""
    messages = [message for message in (result.verdict, result.advice) if message]
    if print_format != PrintFormat.table:
        print_rows(result.frontier or result.scores, print_format)
        for message in messages:
            log_info(message)
        return
    print_scores(result.scores, print_format)
    rank, _ = get_rank_and_world_size()
    if rank == 0 and result.frontier:
        print()
        print_rows(result.frontier, print_format)
    if rank == 0 and messages:
        print("", *messages, sep="\n")


@app.command()
@add_option_groups(*DISTILL_OPTIONS)
def distill(
    bank: BankOption = None,
    name: Annotated[
        str | None,
        Option(help="Name the run. With no other setting, this resumes that run. Default: derived from the settings."),
    ] = None,
    print_format: FormatOption = PrintFormat.table,
    **options: Any,
) -> None:
    """Train a student from a bank (stage two). Repeat the command to resume it.

    Example: loopclip distill --steps 500 --name my-run
    """
    from loopclip.distill.pipeline.commands import distill

    print_run_result(distill(bank=bank, name=name, **drop_none_values(options)), print_format)


@app.command()
@add_option_groups(*SWEEP_OPTIONS, exclude=("arm", "loss", "student", "seed"))
def sweep(
    arms: Annotated[
        list[str] | None,
        Option("--arms", "--arm", help="Compare these loss presets, as in mse,infonce. Default: the recipe's."),
    ] = None,
    losses: Annotated[
        list[str] | None,
        Option("--loss", help="Also compare this loss, written as TERM=WEIGHT,…. Repeat the option for more losses."),
    ] = None,
    students: Annotated[
        list[str] | None,
        Option("--students", "--student", help="Compare these students, as in 1b12i,3b4i. Default: the recipe's."),
    ] = None,
    seeds: Annotated[
        list[str] | None, Option("--seeds", "--seed", help="Train each combination with these seeds. Default: 0,1.")
    ] = None,
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="Vary any recipe key, as in speedup=4,16. Repeat the option for more keys."),
    ] = None,
    bank: BankOption = None,
    print_format: FormatOption = PrintFormat.table,
    **options: Any,
) -> None:
    """Train every combination of arms, students and varied keys, and print each one's scores over seeds.

    Example: loopclip sweep --arms mse,infonce --seeds 0,1 --steps 500
    """
    fixed, varied = partition_sweep_options(drop_none_values(options), vary or ())
    from loopclip.distill.train.sweep import get_varied_keys, sweep

    axes = {
        "arms": _split_list(",".join(arms or ())),
        "losses": losses,
        "students": _split_list(",".join(students or ())),
        "seeds": parse_integers(",".join(seeds or ()), "--seeds") or None,
    }
    rows = sweep(bank=bank, vary=varied, **drop_none_values(axes), **fixed)
    if print_format == PrintFormat.table:
        rows = build_sweep_table(rows, get_varied_keys(varied))
    print_rows(rows, print_format)


@app.command("eval")
@add_option_groups(declare_queries_option, declare_source_options, declare_device_options)
def evaluate(
    run: Annotated[
        str, Argument(help="Score the run with this name or directory. An unfinished run is scored at its checkpoint.")
    ],
    evals: Annotated[
        list[str] | None,
        Option("--eval", metavar="NAME=SRC", help="Score on this source. Default: the bank's evaluation sets."),
    ] = None,
    loops: Annotated[
        str | None, Option(help="Score with each of these vision loop counts, as in 2,4,8. Default: the trained count.")
    ] = None,
    by_layer: Annotated[bool, Option("--by-layer", help="Also compare with the teacher layer by layer.")] = False,
    bank: Annotated[
        str | None, Option(help="Give the name or directory of the run's bank, if it has moved since training.")
    ] = None,
    print_format: FormatOption = PrintFormat.table,
    **options: Any,
) -> None:
    """Score a run again, and append the scores to its ledger.

    Example: loopclip eval my-run --eval photos=photos/
    """
    from loopclip.distill.inference.evaluate import evaluate

    arguments = parse_source_arguments(options | {"evals": evals})
    rows = evaluate(run, loops=parse_integers(loops, "--loops"), by_layer=by_layer, bank=bank, **arguments)
    print_scores(rows, print_format, is_detailed=True)


@app.command()
@add_option_groups(*STUDENT_OPTIONS)
def size(
    bank: Annotated[
        str | None, Option(help="Use this bank's teacher. Default: the newest bank's, or dfn2b if there is no bank.")
    ] = None,
    device: Annotated[
        str | None, Option(help="Measure latency on this device: auto, cpu, mps or cuda. Default: auto.")
    ] = None,
    print_format: FormatOption = PrintFormat.table,
    home: HomeOption = None,
    **options: Any,
) -> None:
    """Print a student's size and speed beside its teacher's, without training it.

    Example: loopclip size --speedup 16
    """
    from loopclip.distill.train.size import student_size

    rows = student_size(bank=bank, home=home, **drop_none_values(options | {"device": device}))
    if print_format == PrintFormat.table:  # transposed, with a column for each tower
        vision, text = rows
        rows = [{"tower": key, "vision": vision[key], "text": text[key]} for key in vision if key != "tower"]
    print_rows(rows, print_format)
