"""Loading the tokenizer that an open_clip config describes."""

import copy
import json
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from loopclip.bank.teachers.base import OPEN_CLIP_CONFIG
from loopclip.bank.teachers.hub import TOKENIZER_FILES, download_files
from loopclip.bank.teachers.library_logging import silence_model_libraries

# open_clip repairs every text with ftfy, and transformers does not. A transformers teacher's copy therefore names one
# of these under TEXT_CLEANING_KEY. Copies of format 2 and earlier lack the key, and keep open_clip's cleaning.
TEXT_CLEANINGS: dict[str, Callable[[str], str]] = {"none": str, "lower": str.lower}
TEXT_CLEANING_KEY = "loopclip_text_cleaning"
# CLIP's BPE tables take longer to build than a small model takes to load. The key is a config as JSON.
_BPE_TOKENIZERS: dict[str, Any] = {}


def load_directory_tokenizer(directory: Path) -> Any:
    """Load the tokenizer in `directory`, which is a bank's copy of any teacher."""
    config = json.loads((directory / OPEN_CLIP_CONFIG).read_bytes())
    text_config = config["model_cfg"]["text_cfg"]
    if text_config.get("tokenizer_type"):
        tokenizer = load_open_clip_tokenizer(f"local-dir:{directory}", text_config)
    elif text_config.get("hf_tokenizer_name"):
        tokenizer = _load_transformers_tokenizer(directory, text_config)
    else:
        tokenizer = load_clip_tokenizer(text_config)
    if TEXT_CLEANING_KEY in config:
        tokenizer.clean_fn = TEXT_CLEANINGS[config[TEXT_CLEANING_KEY]]
    return tokenizer


def write_tokenizer_config(directory: Path, context_length: int, text_cleaning: str | None) -> None:
    """Write an open_clip config with `context_length` for the transformers tokenizer in `directory`.

    `text_cleaning` is a key of TEXT_CLEANINGS, or None to write the file as format 2 did.
    """
    text_config: dict[str, Any] = {"hf_tokenizer_name": "tokenizer", "context_length": context_length}
    if text_cleaning == "lower":
        text_config["tokenizer_kwargs"] = {"clean": "lower"}  # the nearest that open_clip has, for exports
    config: dict[str, Any] = {"model_cfg": {"text_cfg": text_config}}
    if text_cleaning:
        config[TEXT_CLEANING_KEY] = text_cleaning
    (directory / OPEN_CLIP_CONFIG).write_text(json.dumps(config), encoding="utf-8")


def restore_format_2_text_cleaning(directory: Path) -> None:
    """Make a new copy of a transformers teacher clean its texts as the copy that it replaces did."""
    text_config = json.loads((directory / OPEN_CLIP_CONFIG).read_bytes())["model_cfg"]["text_cfg"]
    write_tokenizer_config(directory, text_config["context_length"], None)


def load_open_clip_tokenizer(name: str, text_config: dict[str, Any]) -> Any:
    """Load the tokenizer that `text_config` describes. `name` is an architecture, hf-hub:REPO or local-dir:PATH."""
    import open_clip

    repository = text_config.get("hf_tokenizer_name")
    if repository and not name.startswith("local-dir:"):
        return _load_transformers_tokenizer(download_files(repository, TOKENIZER_FILES), text_config)
    key = json.dumps(text_config, sort_keys=True)
    if key not in _BPE_TOKENIZERS:
        tokenizer = open_clip.get_tokenizer(name)  # also checks the special tokens of `text_config`
        if not isinstance(tokenizer, open_clip.SimpleTokenizer):
            return tokenizer
        _BPE_TOKENIZERS[key] = tokenizer
    return copy.copy(_BPE_TOKENIZERS[key])  # a caller may set its `context_length`


def _load_transformers_tokenizer(directory: Path, text_config: dict[str, Any]) -> Any:
    tokenizers = import_tokenizers()
    with silence_model_libraries():
        return tokenizers.HFTokenizer(
            str(directory),
            context_length=text_config.get("context_length", tokenizers.DEFAULT_CONTEXT_LENGTH),
            tokenizer_mode=text_config.get("tokenizer_mode"),
            **text_config.get("tokenizer_kwargs", {}) | {"trust_remote_code": False},
        )


def load_clip_tokenizer(text_config: dict[str, Any]) -> Any:
    """Load CLIP's BPE tokenizer, with any context length and tokenizer options that `text_config` has."""
    tokenizers = import_tokenizers()
    options = {"context_length": text_config.get("context_length", tokenizers.DEFAULT_CONTEXT_LENGTH)}
    options |= text_config.get("tokenizer_kwargs", {})
    key = json.dumps(options, sort_keys=True)
    if key not in _BPE_TOKENIZERS:
        _BPE_TOKENIZERS[key] = tokenizers.SimpleTokenizer(**options)
    return copy.copy(_BPE_TOKENIZERS[key])


def import_tokenizers() -> Any:
    """Return open_clip's tokenizer module, without importing open_clip."""
    return import_module("loopclip.bank.teachers.open_clip_tokenizers")
