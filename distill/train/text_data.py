"""The tokens and teacher embeddings of a run's captions and unpaired texts, by `BankTexts` index."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loopclip.bank.store.reader import Bank, BankTexts, split_into_chunks
from loopclip.distill.config.run_config import RunConfig
from loopclip.distill.train.device_table import DeviceTable
from loopclip.models.towers import Tokenizer, trim_to_longest_text

MAX_PRETOKENIZED_TEXTS = 200_000


class TextData:
    """The captions of `rows`, if `run_config` reads any, and the unpaired `texts`.

    Tokens are trimmed to the longest text of each batch. If `is_static`, they have one length: that of the run's
    longest text or, with over MAX_PRETOKENIZED_TEXTS, the tokenizer's context length.
    """

    def __init__(
        self,
        run_config: RunConfig,
        bank: Bank,
        rows: np.ndarray,
        texts: BankTexts | None,
        tokenizer: Tokenizer | None,
        is_static: bool,
    ) -> None:
        self.bank = bank
        self.texts = texts
        self.tokenizer = tokenizer
        self.is_static = is_static
        self.text_config = run_config.shape.text
        reads_captions = "captions" in run_config.required_inputs and not run_config.shape.frozen_vision
        self.rows = rows if reads_captions else rows[:0]
        self.has_captions = reads_captions
        self.padding_caption_index = 0
        if is_static:
            chunk_captions = (BankTexts.from_captions(bank, chunk) for chunk in split_into_chunks(self.rows))
            first_captions = next(filter(len, chunk_captions), None)
            self.has_captions = first_captions is not None
            self.padding_caption_index = first_captions.text_indices[0] if first_captions else 0
        self.feature_table = DeviceTable(self, TextData._read_features, lambda data: data._sorted_indices)
        self.token_table = DeviceTable(self, TextData._read_tokens, lambda data: data._sorted_indices)
        self._all_tokens = self._tokenize_all_texts() if is_static and tokenizer and self.text_config else None

    @property
    def is_tokenized(self) -> bool:
        return self._all_tokens is not None

    def list_tables(self) -> list[DeviceTable]:
        """Return the tables that may stay on the device."""
        if not (self.has_captions or self.texts):
            return []
        tables = [self.feature_table] if self.bank.teacher.has_text else []
        return [*tables, self.token_table] if self.is_tokenized else tables

    def look_up_features(self, text_indices: np.ndarray) -> Any:
        """Return the teacher's embeddings of `text_indices`, or None if it has no text tower."""
        return self.feature_table.look_up_rows(text_indices) if self.bank.teacher.has_text else None

    def look_up_tokens(self, text_indices: np.ndarray) -> Any:
        """Return the tokens of `text_indices`, or None if the student has no text tower."""
        return self.token_table.look_up_rows(text_indices) if self.tokenizer and self.text_config else None

    @cached_property
    def _sorted_indices(self) -> np.ndarray:
        captions = BankTexts.from_captions(self.bank, self.rows)
        return np.unique((captions + self.texts if self.texts else captions).text_indices)

    def _tokenize_all_texts(self) -> Tensor | None:
        assert self.text_config
        if max(len(self.rows), len(self.texts or ())) > MAX_PRETOKENIZED_TEXTS:  # before any caption is listed
            return None
        if not 0 < len(self._sorted_indices) <= MAX_PRETOKENIZED_TEXTS:
            return None
        tokens = torch.cat([self._tokenize_texts(chunk) for chunk in split_into_chunks(self._sorted_indices)])
        return trim_to_longest_text(tokens, self.text_config)

    def _tokenize_texts(self, text_indices: np.ndarray) -> Tensor:
        assert self.tokenizer
        return self.tokenizer(BankTexts(self.bank, text_indices).read_strings())

    def _read_tokens(self, text_indices: np.ndarray) -> Tensor:
        assert self.text_config
        if self._all_tokens is not None:
            return self._all_tokens[self._sorted_indices.searchsorted(text_indices)]
        tokens = self._tokenize_texts(text_indices)
        return tokens if self.is_static else trim_to_longest_text(tokens, self.text_config)

    def _read_features(self, text_indices: np.ndarray) -> Tensor:
        return torch.from_numpy(BankTexts(self.bank, text_indices).read_features())
