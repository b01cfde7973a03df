"""The Teacher interface, which wraps a model from open_clip, timm or transformers."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from loopclip.bank.teachers.converters import ConvertedTowers, Modality, convert_tower
from loopclip.models.config import PreprocessConfig, TeacherInfo
from loopclip.runtime.console import log_info
from loopclip.runtime.errors import UserError, wrap_write_errors
from loopclip.runtime.workspace import fsync_path

OPEN_CLIP_CONFIG = "open_clip_config.json"
OPEN_CLIP_WEIGHTS_FILENAME = "open_clip_model.safetensors"
WEIGHTS_FILENAME = "model.safetensors"  # of timm's and transformers' models
VISION_PARAMETER_PREFIXES = ("visual.", "vision_model.", "visual_projection.")
# Where open_clip, timm and transformers keep a vision transformer's blocks.
BLOCK_LIST_NAMES = ("transformer.resblocks", "trunk.blocks", "blocks", "encoder.layer", "encoder.layers", "layers")
EQUAL_LENGTH_TEXTS = ("a dog", "a cat", "a car")  # so that runs of unknown tokens cannot differ in length


class Teacher(ABC):
    """An unmodified fp32 model in evaluation mode, with its library's own preprocessing."""

    library: str
    weights_filename = WEIGHTS_FILENAME
    model: Any
    image_tower: nn.Module
    preprocess: PreprocessConfig
    transform: Callable[[Image.Image], Tensor]
    tokenizer: Any = None  # open_clip's; None for an image-only teacher

    @abstractmethod
    def encode_image(self, images: Tensor) -> Tensor:
        """Embed normalized `images` [B, 3, S, S]. Returns [B, D], not L2-normalized."""

    def encode_text(self, tokens: Tensor) -> Tensor:
        """Embed `tokens` [B, T]. Returns [B, D], not L2-normalized."""
        raise NotImplementedError

    def encode_reference_texts(self, texts: Sequence[str], device: torch.device) -> Tensor:
        """Embed `texts` through the library's own text processing, for the parity check."""
        return self.encode_text(self.tokenizer(list(texts)).to(device))

    def get_text_module(self) -> nn.Module:
        """Return the library's text tower as a separate module, for use when it cannot be converted."""
        raise UserError(
            "This teacher's text tower cannot be used separately. Train one of the student's own: --text auto."
        )

    def get_trimmable_pad_id(self) -> int | None:
        """Return the padding token ID if the library's text tower is certain to ignore padding, else None."""
        return None

    @abstractmethod
    def save_config(self, directory: Path) -> None:
        """Write to `directory` every file except the weights that is needed to load the teacher offline."""

    def convert_towers(self) -> ConvertedTowers:
        """Return both results of `convert_tower`."""
        return ConvertedTowers(self.convert_tower("image"), self.convert_tower("text"))

    def convert_tower(self, modality: Modality) -> Any:
        """Return a new native tower with the outputs of the `modality` tower, or None if there is none.

        The tower is on the CPU, and the model may be moved there.
        """
        self.model.cpu()
        return convert_tower(self, modality).tower if modality == "image" or self.tokenizer else None

    def move_to_device(self, device: torch.device) -> None:
        """Move the library's model to `device`."""
        self.model.to(device)

    def get_vision_blocks(self) -> Sequence[nn.Module]:
        """Return the image tower's transformer blocks, or [] if it has none."""
        modules = dict(self.image_tower.named_modules())
        return next((list(modules[name].children()) for name in BLOCK_LIST_NAMES if name in modules), [])

    @contextmanager
    def capture_intermediates(
        self, layer_indices: Sequence[int], transform: Callable[[Tensor], Tensor]
    ) -> Iterator[list[Tensor]]:
        """Yield a list that receives `transform(output)` of the blocks `layer_indices` as the model runs them."""
        intermediates: list[Tensor] = []

        def capture_output(block: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
            intermediates.append(transform(output[0] if isinstance(output, tuple) else output))

        blocks = self.get_vision_blocks()
        hooks = [blocks[layer_index].register_forward_hook(capture_output) for layer_index in layer_indices]
        try:
            yield intermediates
        finally:
            for hook in hooks:
                hook.remove()

    @torch.no_grad()
    def save(self, directory: Path, name: str) -> TeacherInfo:
        """Write the teacher's config and weights to `directory`, and return its TeacherInfo with the given `name`."""
        directory.mkdir(parents=True, exist_ok=True)
        # Cloned, because safetensors refuses tied weights.
        state_dict = {key: value.cpu().clone().contiguous() for key, value in self.model.state_dict().items()}
        with wrap_write_errors(directory):
            self.save_config(directory)
            weights_sha256 = save_weights(state_dict, directory / self.weights_filename)
        del state_dict
        info = self.build_info(name, weights_sha256)
        assert info.towers is not None
        if not info.towers.vision:
            self._log_conversion_failure(name, "image")
        if info.has_text and not info.towers.text:
            self._log_conversion_failure(name, "text")
        return info

    def _log_conversion_failure(self, name: str, modality: Modality) -> None:
        failure_reason = convert_tower(self, modality).failure_reason
        log_info(
            f"The {modality} tower of {name} cannot be converted to loopclip's transformer: {failure_reason}. "
            f"Its own library runs it, and students cannot inherit from it: their {modality} tower starts from "
            "random weights."
        )

    @torch.no_grad()
    def build_info(self, name: str, weights_sha256: str | None) -> TeacherInfo:
        """Measure the model, and return a TeacherInfo with the given `name` and `weights_sha256`."""
        image = torch.zeros(1, 3, self.preprocess.size, self.preprocess.size)
        with self.capture_intermediates(range(len(self.get_vision_blocks())), lambda tokens: tokens) as outputs:
            pooled, gmacs = run_and_count_gmacs(self.encode_image, image)
        fields = {
            "name": name,
            "library": self.library,
            "weights_sha256": weights_sha256,
            "embed_dim": pooled.shape[1],
            "preprocess": self.preprocess,
            "towers": self.convert_towers().configs,
            "vision_params": sum(weight.numel() for weight in self.model.parameters()),
            "vision_gmacs": gmacs,
        }
        if len({output.shape for output in outputs}) == 1 and outputs[0].ndim == 3:  # one token shape throughout
            _, token_count, width = outputs[0].shape
            fields |= {"depth": len(outputs), "width": width, "patches_per_side": int(token_count**0.5)}
        return TeacherInfo.model_validate(fields | self._build_text_info_fields() if self.tokenizer else fields)

    def _build_text_info_fields(self) -> dict[str, Any]:
        parameter_counts = {name: weight.numel() for name, weight in self.model.named_parameters()}
        non_text_prefixes = (*VISION_PARAMETER_PREFIXES, "logit_", "text_decoder.")  # CoCa's decoder embeds nothing
        bias = getattr(self.model, "logit_bias", None)
        return {
            "logit_scale": self.model.logit_scale.exp().item(),
            "logit_bias": None if bias is None else bias.item(),
            "vision_params": sum(
                size for name, size in parameter_counts.items() if name.startswith(VISION_PARAMETER_PREFIXES)
            ),
            "text_params": sum(
                size for name, size in parameter_counts.items() if not name.startswith(non_text_prefixes)
            ),
            "text_gmacs": run_and_count_gmacs(self.encode_text, self.tokenizer(["a photo"]))[1],
        }


@torch.no_grad()
def require_distinct_texts(tokenizer: Any, encode_text: Callable[[Tensor], Tensor], name: str) -> None:
    """Raise UserError if `tokenizer` and `encode_text` give all captions one embedding. `name` is for the message."""
    tokens = tokenizer(list(EQUAL_LENGTH_TEXTS))
    texts = ", ".join(map(repr, EQUAL_LENGTH_TEXTS))
    if len(tokens.unique(dim=0)) < len(tokens):
        raise UserError(
            f"The tokenizer of {name} does not tell {texts} apart, so its vocabulary is missing or incomplete. "
            "Save the tokenizer that the model was trained with beside the weights."
        )
    embeddings = encode_text(tokens)
    if torch.allclose(embeddings, embeddings[:1], rtol=1e-6, atol=1e-7):
        raise UserError(
            f"{name} gives {texts} the same embedding. Check that its tokenizer is the one that it was trained "
            "with, and that the end token in its config (eos_token_id) is that tokenizer's."
        )


def save_weights(state_dict: dict[str, Tensor], path: Path) -> str:
    """Write `state_dict` to `path`, flush it to disk, and return the file's SHA-256."""
    path.touch()
    default_mode = path.stat().st_mode
    save_file(state_dict, path, metadata={"format": "pt"})
    path.chmod(default_mode)  # safetensors makes a file that its owner alone can read, and banks are shared
    with ThreadPoolExecutor(1) as executor, path.open("rb") as file:
        flush = executor.submit(fsync_path, path)  # the disk works while this thread hashes
        digest = hashlib.file_digest(file, "sha256")
        flush.result()
    return digest.hexdigest()


class SkipWeightInitialization(TorchFunctionMode):
    """Replaces random initialization, which is most of the load time, by zeros for weights that will be overwritten."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_", "erfinv_"):
            tensor = args[0] if args else kwargs["tensor"]
            tensor.detach().zero_()  # trunc_normal_ would resample forever on out-of-range uninitialized memory
            return tensor
        return function(*args, **kwargs)


def run_and_count_gmacs(encode: Callable[[Tensor], Tensor], example: Tensor) -> tuple[Tensor, float]:
    """Return `encode(example)` and its cost in GMACs."""
    from torch.utils.flop_counter import FlopCounterMode  # lazily: it imports Triton

    # The counter sees attention only in the math backend, which uses explicit matmuls.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        output = encode(example)
    return output, counter.get_total_flops() / 2e9
