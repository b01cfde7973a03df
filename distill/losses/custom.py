"""Custom loss terms: registration, transfer to worker processes, and hashing of their code.

A run stores a term's name and a hash of its code, and never the code itself.
"""

import hashlib
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import CellType, CodeType, FunctionType
from typing import NamedTuple, TypeVar

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from loopclip.distill.losses.terms import CUSTOM_LOSS_TERMS, LOSS_TERMS, LossInputs, LossTerm
from loopclip.ledgers.schema import LOSS_VERSION_SEPARATOR
from loopclip.runtime.distributed import STATE_EXPORTERS
from loopclip.runtime.errors import UserError
from loopclip.runtime.seeding import hash_json


class CaptionEmbeddings(NamedTuple):
    """The embeddings of the N images of a batch that have captions, and of one caption of each."""

    student_images: Tensor
    teacher_images: Tensor
    student_texts: Tensor  # the teacher's, if the text tower is frozen
    teacher_texts: Tensor
    describes: Tensor  # bool [N, N]: caption j is one of image i's


@dataclass(frozen=True)
class LossBatch:
    """The argument of a custom loss term: the whole batch's L2-normalized float32 embeddings, of the teacher's size."""

    student: Tensor  # [B, D]
    teacher: Tensor  # [B, D]
    same: Tensor  # bool [B, B]: images i and j are identical
    _captions: CaptionEmbeddings | None = None

    @property
    def captions(self) -> CaptionEmbeddings:
        if self._captions is None:
            raise UserError("A loss term reads `captions`. Register it with loss_term(NAME, captions=True).")
        return self._captions


Formula = TypeVar("Formula", bound=Callable[[LossBatch], Tensor])


def loss_term(name: str, *, captions: bool = False, anchors: bool = True) -> Callable[[Formula], Formula]:
    """Register a function from a `LossBatch` to a scalar, so that `loss={name: weight}` trains with it.

    Pass `captions=True` if it reads `LossBatch.captions`. Pass `anchors=False` if it is invariant to a rotation of
    the student's embeddings: a run with only such terms stores a rotation to the teacher's basis.
    """
    if not isinstance(name, str) or not re.fullmatch("[a-z][a-z0-9_]*", name):
        raise UserError(
            f'name={name!r} is not valid. Name a loss term in lower-case letters, digits and _, as in @loss_term("l1").'
        )
    if name in LOSS_TERMS:
        raise UserError(f"The loss term {name!r} is built in. Give yours another name.")

    def register_function(function: Formula) -> Formula:
        registration_hash = hash_json(hash_function(function, include_containers=True), captions, anchors)
        formula = _CustomFormula(name, function, captions, registration_hash)
        CUSTOM_LOSS_TERMS[name] = LossTerm(
            formula,
            required_inputs=("captions", "teacher's text") if captions else (),
            anchors_embedding_basis=anchors,
            get_versioned_name=formula.get_versioned_name,
        )
        return function

    return register_function


@dataclass(frozen=True)
class _CustomFormula:
    """Adapts a user's `function` to `LossInputs`, and validates its result."""

    name: str
    function: Callable[[LossBatch], Tensor]
    reads_captions: bool
    registration_hash: str

    def get_versioned_name(self) -> str:
        """Hash the function again, since a global that it reads may have changed after registration."""
        current_hash = hash_function(self.function, include_containers=False)
        return self.name + LOSS_VERSION_SEPARATOR + hash_json(self.registration_hash, current_hash)[:8]

    def __call__(self, inputs: LossInputs) -> Tensor:
        captions = None
        if self.reads_captions:
            pairs = inputs.pairs
            captions = CaptionEmbeddings(
                student_images=pairs.image.projected,
                teacher_images=pairs.image.teacher,
                student_texts=pairs.text.projected,
                teacher_texts=pairs.text.teacher,
                describes=pairs.is_match,
            )
        image = inputs.image
        value = self.function(LossBatch(image.projected, image.teacher, image.is_duplicate, captions))
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise UserError(f"The loss term {self.name!r} must return a tensor of one number, such as a .mean().")
        if torch.is_grad_enabled() and not value.requires_grad:
            raise UserError(f"The loss term {self.name!r} has no gradient. Compute it from the student's embeddings.")
        return value.reshape(()).float()


@dataclass(frozen=True)
class _TransferredFormula:
    """A custom term in a worker process. Nothing is unpickled, and no error is raised, unless a run uses it."""

    name: str
    versioned_name: str  # as the parent process computed it
    pickled_formula: bytes | None
    pickling_error: str

    @cached_property
    def formula(self) -> Callable[[LossInputs], Tensor]:
        assert self.pickled_formula is not None
        return pickle.loads(self.pickled_formula)

    def get_versioned_name(self) -> str:
        if self.pickled_formula is None:
            raise UserError(
                f"The loss term {self.name!r} cannot be sent to the other processes: {self.pickling_error}. "
                "Create that object inside the function, pass devices=1, or start the script with torchrun."
            )
        return self.versioned_name

    def __call__(self, inputs: LossInputs) -> Tensor:
        return self.formula(inputs)


def _transfer_formula(formula: _CustomFormula) -> _TransferredFormula:
    """Pickle `formula` and its module's objects by value, since importing that module would lose later changes."""
    function = formula.function.func if isinstance(formula.function, partial) else formula.function
    module = sys.modules.get(function.__module__)
    with ExitStack() as stack:
        if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return _TransferredFormula(formula.name, formula.get_versioned_name(), cloudpickle.dumps(formula), "")
        except Exception as error:  # any object's __reduce__ can raise
            return _TransferredFormula(formula.name, formula.get_versioned_name(), None, str(error))


def _export_terms() -> Callable[[], None]:
    """Return a picklable function that registers this process's custom terms in a worker process."""
    terms = {}
    for name, term in CUSTOM_LOSS_TERMS.items():
        assert isinstance(term.formula, _CustomFormula)
        formula = _transfer_formula(term.formula)
        terms[name] = replace(term, formula=formula, get_versioned_name=formula.get_versioned_name)
    return partial(_import_terms, terms)


def _import_terms(terms: dict[str, LossTerm]) -> None:
    CUSTOM_LOSS_TERMS.update(terms)


STATE_EXPORTERS.append(_export_terms)


def hash_function(function: object, *, include_containers: bool) -> str:
    """Hash what `function` computes, so that an edited term is never mistaken for that of a finished run.

    The hash covers its bytecode, the numbers, strings and tensors that it references, and the functions of its
    module that it calls. It ignores comments, formatting, libraries and the attributes of other objects.
    Without `include_containers` it also ignores lists, sets and dicts, which the function may mutate as it runs.
    """
    inner = function.func if isinstance(function, partial) else function
    if not isinstance(inner, FunctionType):
        raise UserError(f"A loss term must be a function, not a {type(inner).__name__}. Call it from one.")
    return hash_json(_describe_value(function, inner.__module__, include_containers, ()))


def _describe_value(value: object, module_name: str, include_containers: bool, ancestor_ids: tuple[int, ...]) -> object:
    """Convert `value` to JSON data. `ancestor_ids` detects cycles, such as a recursive function."""
    if id(value) in ancestor_ids:
        return "itself"

    def describe_child(child: object) -> object:
        return _describe_value(child, module_name, include_containers, (*ancestor_ids, id(value)))

    match value:
        case None | bool() | int() | float() | str() | bytes() | np.generic():
            return repr(value)
        case list() | set() | dict() if not include_containers:
            return None
        case tuple() | list():
            return [describe_child(item) for item in value]
        case set() | frozenset():
            return sorted(repr(describe_child(item)) for item in value)
        case Mapping():
            return describe_child(tuple(value.items()))
        case Tensor():
            return describe_child(value.detach().cpu().double().numpy())
        case np.ndarray():
            return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        case nn.Module():
            return [repr(value), describe_child(tuple(value.state_dict().values()))]
        case partial():
            return describe_child((value.func, value.args, *value.keywords.items()))
        case CodeType():
            return [value.co_code.hex(), value.co_names, describe_child(value.co_consts)]
        case FunctionType() if value.__module__ == module_name or value.__closure__:
            names = _iterate_global_names(value.__code__)
            used_globals = {name: value.__globals__[name] for name in names if name in value.__globals__}
            module_globals = tuple(used_globals.items()) if value.__module__ == module_name else ()
            defaults = (value.__defaults__, *(value.__kwdefaults__ or {}).items())
            return describe_child((value.__code__, defaults, module_globals, value.__closure__))
        case CellType() if value != CellType():  # an empty cell is a variable that is not assigned yet
            return describe_child(value.cell_contents)
    return getattr(value, "__name__", type(value).__name__)


def _iterate_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_global_names(constant)
