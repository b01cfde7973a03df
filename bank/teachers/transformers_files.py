"""Locating a transformers model's files, in a directory or on the Hub: plain, sentence-transformers or PEFT."""

import json
from pathlib import Path
from typing import NamedTuple

from loopclip.bank.teachers.hub import TOKENIZER_FILES, download_files
from loopclip.runtime.errors import UserError

MODEL_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
MODULE_LIST = "modules.json"  # of sentence-transformers
ENTRY_FILES = (MODEL_CONFIG, ADAPTER_CONFIG, MODULE_LIST)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class ModelFiles(NamedTuple):
    """The directories of a transformers model and of its optional PEFT adapter."""

    model_directory: Path
    adapter_directory: Path | None = None

    @property
    def directories(self) -> list[Path]:
        """The directories in lookup order: an adapter's tokenizer and processor replace those of its base model."""
        return [directory for directory in (self.adapter_directory, self.model_directory) if directory]

    def find_directory(self, filenames: tuple[str, ...]) -> Path | None:
        """Return the first of `directories` that has one of `filenames`."""
        return next((path for path in self.directories if any((path / name).exists() for name in filenames)), None)


def locate_model_files(source: str | Path) -> ModelFiles:
    """Locate the files of `source`, which is a directory, or the name of a repository that is then downloaded."""
    directory = _get_model_directory(source)
    if not (directory / ADAPTER_CONFIG).exists():
        return ModelFiles(directory)
    if (directory / MODEL_CONFIG).exists():  # as in transformers, a model beside the adapter is its base
        return ModelFiles(directory, directory)
    base = _read_base_model(directory)
    if isinstance(base, str) and (not base or base.startswith((".", "~")) or base.count("/") > 1 or "\\" in base):
        raise UserError(
            f"The base model of the adapter in {directory}, {base!r}, does not exist. "
            f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to that model's directory or its name on the Hub."
        )
    base_directory = _get_model_directory(base)
    if (base_directory / ADAPTER_CONFIG).exists():
        raise UserError(
            f"The base model of the adapter in {directory}, {base}, has an adapter too. "
            "Merge that one with peft's merge_and_unload(), and save it with save_pretrained()."
        )
    return ModelFiles(base_directory, directory)


def list_local_directories(directory: Path) -> list[Path]:
    """Return `directory` and the other local directories that its model is read from, without downloading."""
    module_directory = directory / _read_module_path(directory)
    directories = [directory, module_directory]
    if (module_directory / ADAPTER_CONFIG).exists() and not (module_directory / MODEL_CONFIG).exists():
        base = _read_base_model(module_directory)
        if isinstance(base, Path):
            directories.append(base / _read_module_path(base))
    return list(dict.fromkeys(directories))


def _get_model_directory(source: str | Path) -> Path:
    return source / _read_module_path(source) if isinstance(source, Path) else _download_model(source)


def _download_model(repository: str) -> Path:
    snapshot_directory = download_files(repository, ENTRY_FILES)
    module_path = _read_module_path(snapshot_directory)
    directory = snapshot_directory / module_path

    def download_module_files(*filenames: str, first_only: bool = False) -> None:
        download_files(repository, [(module_path / name).as_posix() for name in filenames], first_only=first_only)

    download_module_files(*dict.fromkeys((MODEL_CONFIG, ADAPTER_CONFIG, *PROCESSOR_FILES, *TOKENIZER_FILES)))
    if (directory / ADAPTER_CONFIG).exists():
        download_module_files(*ADAPTER_WEIGHT_FILES, first_only=True)
    if (directory / MODEL_CONFIG).exists():
        download_module_files(*WEIGHT_FILES, first_only=True)
        for index_path in directory.glob("*.index.json"):
            for shard_name in sorted(set(json.loads(index_path.read_bytes())["weight_map"].values())):
                download_module_files(shard_name)
    return directory


def _read_module_path(directory: Path) -> Path:
    """Return the path of the sentence-transformers model module, relative to `directory`."""
    path = directory / MODULE_LIST
    if not path.exists():
        return Path()
    model_module, *later_modules = json.loads(path.read_bytes())
    for module in later_modules:
        if not module["type"].endswith(".Normalize"):  # a bank normalizes every embedding anyway
            raise UserError(
                f"{path} applies {module['type']} to the model's embeddings, which loopclip cannot do. "
                "Choose a model with no module after the first but Normalize."
            )
    return Path(model_module["path"])


def _read_base_model(adapter_directory: Path) -> str | Path:
    """Return the base model of the adapter in `adapter_directory`: a Path if it is a directory, else its name.

    As in peft, a relative path is resolved against the working directory.
    """
    name = json.loads((adapter_directory / ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path") or ""
    return Path(name).resolve() if name and Path(name).is_dir() else name
