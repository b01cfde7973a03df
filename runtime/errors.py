"""Errors that a user can fix. The CLI prints them as one message, with no traceback."""

import importlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

TORCH_OUT_OF_MEMORY_MESSAGES = (
    "DefaultCPUAllocator",
    "std::bad_alloc",
    "Storage size calculation overflowed",
    "out of memory",
)


class UserError(Exception):
    """An invalid command or input. The message gives the cause and the fix."""


class CorruptDataError(UserError):
    """Stored data differs from what was written."""


def is_host_memory_error(error: BaseException) -> bool:
    """Return whether `error` is Python's, torch's or DuckDB's out-of-memory error, without importing the last two."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryException":
        return True
    return isinstance(error, RuntimeError) and any(message in str(error) for message in TORCH_OUT_OF_MEMORY_MESSAGES)


def is_integer_overflow_error(error: BaseException) -> bool:
    """Return whether `error` reports an integer that exceeds a machine word or Python's limit on parsed digits."""
    return isinstance(error, OverflowError) or (isinstance(error, ValueError) and "int_max_str_digits" in str(error))


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Raise OSError for `path` where safetensors or tokenizers report one, such as a full disk, as another type."""
    try:
        yield
    except Exception as error:
        match = re.search(r"\(os error (\d+)\)", str(error))  # how Rust formats an errno
        if match:
            error_number = int(match[1])
            raise OSError(error_number, os.strerror(error_number), str(path)) from error
        raise


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional dependency `module`, or raise a UserError with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f'This needs the package {module}. In the loopclip checkout, run: pip install ".[{extra}]"'
        ) from error
