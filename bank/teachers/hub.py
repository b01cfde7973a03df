"""Downloading files from the Hugging Face Hub by name. Many mirrors serve files but cannot list a repository.

The Hub's client is imported on use, since most commands download nothing.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

VOCABULARY_FILES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
)
TOKENIZER_FILES = (
    "tokenizer_config.json",
    *VOCABULARY_FILES,
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
)


def download_files(repository: str, filenames: Sequence[str], *, first_only: bool = False) -> Path:
    """Download those of `filenames` that `repository` has, and return its directory in the cache.

    With `first_only`, stop at the first that exists. If none exists, raise the Hub's error for the first.
    """
    from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    directory = None
    errors = []
    for filename in filenames:
        # Without a network, asking again for a file that is known to be absent would wait for several retries.
        if directory and try_to_load_from_cache(repository, filename) is _CACHED_NO_EXIST:
            continue
        try:
            path = Path(hf_hub_download(repository, filename))
        except EntryNotFoundError as error:
            # The client raises this for a 403 or a 503 too. With no response at all, the cache alone decides.
            response = _find_response(error)
            if response is not None and response.status_code != 404:
                raise
            errors.append(error)
            continue
        directory = path.parents[filename.count("/")]
        if first_only:
            break
    if directory is None:
        raise errors[0]
    return directory


def describe_download_failure(error: BaseException) -> str | None:
    """Return the Hub's reason for `error`, with the fix if there is a specific one, or None if it gave no reason."""
    from huggingface_hub.errors import GatedRepoError, OfflineModeIsEnabled

    causes = list(_iterate_causes(error))
    if any(isinstance(cause, OfflineModeIsEnabled) for cause in causes):
        return (
            "Its files are not in the Hugging Face cache, and offline mode is on. Unset HF_HUB_OFFLINE to fetch them."
        )
    response = _find_response(error)
    if response is None:
        return None
    description = f"The download was refused: HTTP {response.status_code} for {response.url}."
    reason = response.headers.get("X-Error-Message")
    if reason:
        description += f" The Hub says: {reason}"
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        description += " The model is gated: accept its terms on its Hub page, and run `hf auth login`."
    return description


def _find_response(error: BaseException) -> Any:
    responses = (getattr(cause, "response", None) for cause in _iterate_causes(error))
    return next((response for response in responses if response is not None), None)


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
