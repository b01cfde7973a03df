"""Keeping training and evaluation data apart: images, held-out texts and the user's queries."""

from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import chain, compress

import numpy as np

from loopclip.bank.deduplication import ImageSet
from loopclip.bank.sources.filesystem import read_nonempty_lines, to_absolute_path
from loopclip.bank.store.reader import Bank, BankTexts, hash_texts, split_into_chunks
from loopclip.distill.config.architecture import FROZEN
from loopclip.distill.losses.terms import get_loss_terms
from loopclip.distill.student import load_tokenizer, parse_tokenizer_kind
from loopclip.distill.train.request import ResolvedRequest
from loopclip.evals.contamination import TrainingImageIndex, load_bank_fingerprints
from loopclip.evals.harness import EvalSet
from loopclip.models.towers import Tokenizer
from loopclip.runtime.console import log_info
from loopclip.runtime.errors import UserError
from loopclip.runtime.parallel import iterate_batches
from loopclip.runtime.workspace import PathLike

TEXT_BATCH_SIZE = 4096


def build_decontaminated_sets(bank: Bank, training_images: TrainingImageIndex) -> list[EvalSet]:
    """Return `bank`'s evaluation sets without `training_images` and their near duplicates. An empty set is dropped."""
    if not (training_images.content_hashes and bank.eval_splits):
        return [EvalSet(bank, split) for split in bank.eval_splits]
    # All sets are compared at once, as when the bank was built, so that both find the same near duplicates.
    eval_rows = np.sort(np.concatenate([bank.get_split_rows(split) for split in bank.eval_splits]))
    seen_rows = find_seen_rows(bank, eval_rows, training_images)
    eval_sets = []
    for split in bank.eval_splits:
        is_unseen = ~np.isin(bank.get_split_rows(split), seen_rows)
        if not is_unseen.all():
            counts = f"{(~is_unseen).sum():,} of {len(is_unseen):,}"
            log_info(f"{split}: left out {counts} images that were trained on, or copies of them.")
        if is_unseen.any():
            eval_sets.append(EvalSet(bank, split, is_unseen))
    return eval_sets


def find_seen_rows(bank: Bank, rows: np.ndarray, training_images: TrainingImageIndex) -> np.ndarray:
    """Return those of `bank`'s `rows` whose image, or a near duplicate of it, is in `training_images`."""
    fingerprints = load_bank_fingerprints(bank, rows)
    return rows[training_images.contains(fingerprints, ImageSet.from_bank(bank, rows).load_thumbnails)]


def read_queries(path: PathLike | None) -> tuple[str, ...]:
    """Return the distinct nonempty lines of the file at `path`, or no queries if `path` is None."""
    if path is None:
        return ()
    queries = tuple(dict.fromkeys(read_nonempty_lines(to_absolute_path(path))))
    if not queries:
        raise UserError(f"--queries {path} holds no query. Write one on each line.")
    return queries


def select_training_texts(request: ResolvedRequest, bank: Bank, rows: np.ndarray, queries: Sequence[str]) -> BankTexts:
    """Return the distinct unpaired texts that `request` trains on, without `queries` or any other scored text.

    The captions of `rows` are included only if the text tower trains alone, since no image then supplies them.
    """
    recipe = request.recipe
    texts = BankTexts.from_text_files(bank, held_out=False)
    matches_teacher = any(term.matches_teacher_embeddings for term in get_loss_terms(request.loss_weights))
    uses_texts = recipe.text != FROZEN and matches_teacher
    if recipe.student == FROZEN or request.has_separate_towers:
        texts += BankTexts.from_captions(bank, rows)
    elif texts and not uses_texts:
        log_info(f"This run leaves the bank's {len(texts):,} texts unused. To learn from them, use --recipe text.")
    if not (uses_texts and texts):
        return BankTexts(bank, np.zeros(0, np.int64))
    _, first_indices = np.unique(texts.read_hashes(), return_index=True)
    texts = texts[np.sort(first_indices)]
    tokenizer_kind = parse_tokenizer_kind(recipe.tokenizer, bank.teacher.has_text)
    tokenizer = load_tokenizer(tokenizer_kind, bank, recipe.tokenizer.removeprefix("hf:"))
    scored_ids = compute_text_ids(chain(queries, _iterate_scored_texts(bank)), tokenizer)
    is_scored = np.asarray(np.isin(compute_text_ids(iterate_strings(texts), tokenizer), scored_ids).any(1))
    if is_scored.any():
        log_info(f"{is_scored.sum():,} texts are left out of training, because they are scored.")
    return texts[~is_scored]


def compute_text_ids(texts: Iterable[str], tokenizer: Tokenizer) -> np.ndarray:
    """Return int64 [N, 2]: the hash of each of `texts`, and the hash of its tokens under `tokenizer`.

    Texts that share either count as one, since a tokenizer may drop punctuation, map a whole script to one token, or
    truncate.
    """
    id_batches = [np.zeros((0, 2), np.int64)]
    for batch in iterate_batches(texts, TEXT_BATCH_SIZE):
        digests = b"".join(blake2b(tokens.tobytes(), digest_size=8).digest() for tokens in tokenizer(batch).numpy())
        id_batches.append(np.stack([hash_texts(batch), np.frombuffer(digests, "<i8")], 1))
    return np.concatenate(id_batches)


def iterate_strings(texts: BankTexts) -> Iterator[str]:
    """Yield the strings of `texts`, reading one chunk at a time."""
    for indices in split_into_chunks(np.arange(len(texts))):
        yield from texts[indices].read_strings()


def _iterate_scored_texts(bank: Bank) -> Iterator[str]:
    """Yield `bank`'s held-out texts, and the captions and class prompts of its evaluation sets."""
    yield from iterate_strings(BankTexts.from_text_files(bank, held_out=True))
    for split in bank.eval_splits:
        yield from iterate_strings(BankTexts.from_captions(bank, bank.get_split_rows(split)))
        yield from chain.from_iterable(bank.read_split_classes(split).prompts)


def filter_holdout_texts(bank: Bank, training_ids: np.ndarray, tokenizer: Tokenizer | None) -> BankTexts:
    """Return `bank`'s held-out texts that a run has not trained on.

    `training_ids` has the text ids of the run and its ancestors, and `tokenizer` is the run's own.
    """
    texts = BankTexts.from_text_files(bank, held_out=True)
    return texts[_compute_unseen_mask(texts.read_strings(), training_ids, tokenizer, "held-out texts")]


def filter_unseen_queries(queries: Sequence[str], training_ids: np.ndarray, tokenizer: Tokenizer | None) -> list[str]:
    """Return the `queries` whose text ids under `tokenizer` are not in `training_ids`."""
    return list(compress(queries, _compute_unseen_mask(queries, training_ids, tokenizer, "queries")))


def _compute_unseen_mask(
    texts: Sequence[str], training_ids: np.ndarray, tokenizer: Tokenizer | None, description: str
) -> np.ndarray:
    if tokenizer is None:  # the text tower is the teacher's, so the run trained on no text
        return np.ones(len(texts), bool)
    is_unseen = np.asarray(~np.isin(compute_text_ids(texts, tokenizer), training_ids).any(1))
    if not is_unseen.all():
        log_info(f"Left out {(~is_unseen).sum():,} of the {len(is_unseen):,} {description}, which were trained on.")
    return is_unseen
