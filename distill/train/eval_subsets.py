"""--eval-subset: two disjoint halves of the evaluation data, so that one can select a student and the other score it.

The parity of an item's hash decides its half, so identical items share one, in every set and every bank revision.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from loopclip.bank.store.reader import BankTexts, hash_texts
from loopclip.distill.config.recipe import EvalSubset
from loopclip.evals.harness import EvalSet


def select_eval_images(eval_sets: Sequence[EvalSet], subset: EvalSubset) -> Sequence[EvalSet]:
    """Restrict each of `eval_sets` to the images of `subset`. A set that has none is dropped."""
    if subset == "all":
        return eval_sets
    restricted_sets = []
    for eval_set in eval_sets:
        rows = eval_set.rows[_compute_subset_mask(eval_set.content_hashes.numpy(), subset)]
        if len(rows):
            keep_mask = np.isin(eval_set.bank.get_split_rows(eval_set.name), rows)
            restricted_sets.append(EvalSet(eval_set.bank, eval_set.name, keep_mask))
    return restricted_sets


def select_eval_texts(texts: BankTexts | None, subset: EvalSubset) -> BankTexts | None:
    """Return those of the held-out `texts` that are in `subset`."""
    return texts[_compute_subset_mask(texts.read_hashes(), subset)] if texts else texts


def select_eval_queries(queries: Sequence[str], subset: EvalSubset) -> list[str]:
    """Return those of the user's `queries` that are in `subset`."""
    return list(compress(queries, _compute_subset_mask(hash_texts(queries), subset)))


def _compute_subset_mask(hashes: np.ndarray, subset: EvalSubset) -> np.ndarray:
    if subset == "all":
        return np.ones(len(hashes), bool)
    return np.asarray(hashes % 2 == int(subset == "report"))
