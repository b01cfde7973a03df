"""Loading of files that torch.save wrote, without executing code from them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch


def load_torch_file_safely(path: Path) -> Any:
    """Load tensors, plain data, and NumPy scalars and arrays from `path`. Other types raise pickle.UnpicklingError."""
    constructors: Any = (np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0])
    # NumPy 1 and NumPy 2 define the constructors in different modules.
    allowed_globals: list[Any] = [
        (constructor, f"numpy.{package}.multiarray.{constructor.__name__}")
        for constructor in constructors
        for package in ("core", "_core")
    ]
    allowed_globals += [np.ndarray, np.dtype]
    allowed_globals += [type(np.dtype(type_code)) for type_code in ("f2", "f4", "f8", "i4", "i8", "u4", "?")]
    with torch.serialization.safe_globals(allowed_globals):
        return torch.load(path, map_location="cpu", weights_only=True)
