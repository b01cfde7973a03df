"""Whether torch.compile can run on this machine."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch


def has_compiler(device_type: str) -> bool:
    """Return whether this machine has what torch.compile needs for `device_type`."""
    if device_type not in ("cpu", "cuda"):
        return False
    if device_type == "cuda":
        supports_triton = importlib.util.find_spec("triton") and torch.cuda.get_device_capability() >= (7, 0)
        if not supports_triton:
            return False
    python_header = Path(sysconfig.get_paths()["include"], "Python.h")
    return bool(shutil.which(os.environ.get("CXX", "g++"))) and python_header.exists()
