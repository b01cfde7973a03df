"""Silencing the model libraries while a teacher loads, without changing the logging of the host program."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

LOGGER_NAMES = ("huggingface_hub", "open_clip", "timm", "transformers")


@contextmanager
def silence_model_libraries() -> Iterator[None]:
    """Suppress the logs of LOGGER_NAMES, whose failures loopclip reports itself, and transformers' progress bars."""
    from transformers.utils import logging as transformers_logging  # importing it sets its logger's level

    with ExitStack() as stack:
        for logger in map(logging.getLogger, LOGGER_NAMES):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        previous_hook = transformers_logging.set_tqdm_hook(
            lambda create_bar, args, kwargs: create_bar(*args, **kwargs | {"disable": True})
        )
        stack.callback(transformers_logging.set_tqdm_hook, previous_hook)
        yield
