"""The Python API: one function for each command. Each is imported on first use, since most need torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from loopclip.runtime.errors import UserError

if TYPE_CHECKING:
    from loopclip.bank.query import bank_info, bank_sql, verify_bank
    from loopclip.bank.sources import SourceOptions
    from loopclip.bank.write.build import add_to_bank, build_bank, revert_bank
    from loopclip.bank.write.consensus import consensus_bank
    from loopclip.bank.write.feature_import import import_bank
    from loopclip.bank.write.preview import preview_bank
    from loopclip.distill.adapt.classification import adapt_fewshot, adapt_unlearn
    from loopclip.distill.adapt.grounding import adapt_ground, locate
    from loopclip.distill.demo import demo
    from loopclip.distill.export.export import export
    from loopclip.distill.inference.compare import compare
    from loopclip.distill.inference.embed import embed
    from loopclip.distill.inference.evaluate import evaluate
    from loopclip.distill.inference.predict import classify, score
    from loopclip.distill.inference.search import search_bank
    from loopclip.distill.losses.custom import LossBatch, loss_term
    from loopclip.distill.pipeline.commands import distill, run
    from loopclip.distill.runs.listing import list_workspace
    from loopclip.distill.runs.loading import load_student
    from loopclip.distill.runs.removal import remove
    from loopclip.distill.train.size import student_size
    from loopclip.distill.train.sweep import sweep
    from loopclip.evals.report import write_report
    from loopclip.ledgers.query import ledger_sql
    from loopclip.ledgers.views import write_ledger_views

__all__ = [
    "LossBatch",
    "SourceOptions",
    "UserError",
    "adapt_fewshot",
    "adapt_ground",
    "adapt_unlearn",
    "add_to_bank",
    "bank_info",
    "bank_sql",
    "build_bank",
    "classify",
    "compare",
    "consensus_bank",
    "demo",
    "distill",
    "embed",
    "evaluate",
    "export",
    "import_bank",
    "ledger_sql",
    "list_workspace",
    "load_student",
    "locate",
    "loss_term",
    "preview_bank",
    "remove",
    "revert_bank",
    "run",
    "score",
    "search_bank",
    "student_size",
    "sweep",
    "verify_bank",
    "write_ledger_views",
    "write_report",
]

_MODULES = {
    "bank.write.build": ("add_to_bank", "build_bank", "revert_bank"),
    "bank.write.consensus": ("consensus_bank",),
    "bank.write.feature_import": ("import_bank",),
    "bank.write.preview": ("preview_bank",),
    "bank.query": ("bank_info", "bank_sql", "verify_bank"),
    "distill.inference.search": ("search_bank",),
    "bank.sources": ("SourceOptions",),
    "distill.adapt.classification": ("adapt_fewshot", "adapt_unlearn"),
    "distill.inference.embed": ("embed",),
    "distill.inference.predict": ("classify", "score"),
    "distill.demo": ("demo",),
    "distill.export.export": ("export",),
    "distill.adapt.grounding": ("adapt_ground", "locate"),
    "distill.runs.loading": ("load_student",),
    "distill.losses.custom": ("LossBatch", "loss_term"),
    "distill.pipeline.commands": ("distill", "run"),
    "distill.train.size": ("student_size",),
    "distill.train.sweep": ("sweep",),
    "distill.inference.compare": ("compare",),
    "distill.inference.evaluate": ("evaluate",),
    "distill.runs.listing": ("list_workspace",),
    "distill.runs.removal": ("remove",),
    "ledgers.query": ("ledger_sql",),
    "ledgers.views": ("write_ledger_views",),
    "evals.report": ("write_report",),
}

# `distill` names both a subpackage and a function. Python binds a subpackage here only when it is first imported.
import_module("loopclip.distill")
globals().pop("distill", None)  # pytest also imports this file, under the name of the checkout or as `__init__`


def __getattr__(name: str) -> Any:
    for module_name, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"loopclip.{module_name}"), name)
    raise AttributeError(f"module 'loopclip' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
