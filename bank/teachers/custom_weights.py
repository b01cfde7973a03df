"""Finding and loading a user's own checkpoint of an open_clip model."""

import pickle
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loopclip.runtime.errors import UserError

if TYPE_CHECKING:
    from torch import nn


WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
# A Hub repository may hold one model in several of these formats.
STANDARD_WEIGHTS_PATTERN = re.compile(r"(open_clip_|adapter_)?(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin|pth)")
TRAINER_STATE_PATTERN = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.\w+")


def find_custom_weights(directory: Path) -> Path | None:
    """Return the weights file in `directory` if it has a non-standard name, which its library would not find.

    Raises UserError if there is such a file and the choice is ambiguous.
    """
    files = sorted(file for file in directory.glob("[!.]*") if file.suffix.lower() in WEIGHTS_SUFFIXES)
    files = [file for file in files if not TRAINER_STATE_PATTERN.fullmatch(file.name)]
    custom_files = [file for file in files if not STANDARD_WEIGHTS_PATTERN.fullmatch(file.name)]
    if custom_files and len(files) > 1:
        names = ", ".join(file.name for file in files)
        raise UserError(
            f"{directory} holds several files of weights: {names}. Say which with --weights FILE, or keep one."
        )
    return custom_files[0] if custom_files else None


def load_custom_weights(model: "nn.Module", path: Path) -> None:
    """Load the checkpoint at `path` into the open_clip `model`. Every tensor must be present with the same shape."""
    import open_clip

    # DistributedDataParallel and torch.compile each add a component to the keys.
    state_dict = {
        name.replace("_orig_mod.", "").removeprefix("module."): tensor
        for name, tensor in _read_state_dict(path).items()
    }
    if hasattr(model, "text"):
        state_dict = open_clip.model.convert_to_custom_text_state_dict(state_dict)
    actual_shapes = {name: getattr(tensor, "shape", None) for name, tensor in state_dict.items()}
    expected_shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    all_names = actual_shapes | expected_shapes
    mismatched_names = sorted(name for name in all_names if actual_shapes.get(name) != expected_shapes.get(name))
    if mismatched_names:
        raise UserError(
            f"{path} is not of this architecture: {len(mismatched_names):,} tensors, such as {mismatched_names[0]}, "
            "are missing, extra or of another size. Give --teacher the name that it was trained under."
        )
    model.load_state_dict(state_dict)


def _read_state_dict(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    from loopclip.runtime.safe_load import load_torch_file_safely

    try:
        checkpoint: Any = load_file(path) if path.suffix.lower() == ".safetensors" else load_torch_file_safely(path)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is corrupt, or holds more than tensors and plain data, and loopclip runs no code from a file. "
            "Save the model's state_dict() alone."
        ) from error
    except (EOFError, OSError, RuntimeError, SafetensorError) as error:
        raise UserError(f"{path} cannot be read as weights, and may be truncated. Copy or save it again.") from error
    if not isinstance(checkpoint, dict):
        raise UserError(f"{path} holds no named tensors. Save the model's state_dict().")
    return checkpoint.get("state_dict", checkpoint)
