"""The reference loops that loopclip is compared with. Each runs in its own process and prints lines of `rate N`."""

import csv
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import open_clip
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset, default_collate

from loopclip.runtime.device import has_native_bf16


class CaptionTableDataset(Dataset):
    """The distinct images of the TSV file at `table_path`. An item is a transformed image and its index."""

    def __init__(self, table_path: str, transform: Any) -> None:
        captions_by_path = defaultdict(list)
        with Path(table_path).open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file, delimiter="\t"):
                captions_by_path[row["filepath"]].append(row["title"])
        self.paths = list(captions_by_path)
        self.captions = list(captions_by_path.values())
        self.transform = transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.open(self.paths[index])), index


def print_rate(amount: float, start_time: float) -> None:
    """Wait for the device, then print `amount` divided by the seconds since `start_time`."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    print(f"rate {amount / (time.perf_counter() - start_time)}", flush=True)


@torch.inference_mode()
def extract_features(device: str, table_path: str, teacher: str, batch_size: str, worker_count: str) -> None:
    """Compute pooled image and caption features, under autocast where that is faster. Prints one overall rate."""
    model, transform = open_clip.create_model_from_pretrained(teacher, device=device)
    dataset = CaptionTableDataset(table_path, transform)
    tokenizer = open_clip.get_tokenizer(teacher)

    def collate_batch(batch: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
        images, indices = default_collate(batch)
        return images, tokenizer([caption for index in indices for caption in dataset.captions[index]])

    is_cuda = device == "cuda"
    loader = DataLoader(
        dataset, int(batch_size), num_workers=int(worker_count), collate_fn=collate_batch, pin_memory=is_cuda
    )
    model.eval()
    features = []
    start_time = time.perf_counter()
    with torch.autocast(device, torch.bfloat16, enabled=has_native_bf16(device)):
        for batch in loader:
            images, tokens = (tensor.to(device, non_blocking=is_cuda) for tensor in batch)
            features += [model.encode_image(images).cpu(), model.encode_text(tokens).cpu()]
    print_rate(len(dataset), start_time)


def train_mini(
    device: str, table_path: str, image_size: str, batch_size: str, worker_count: str, step_count: str
) -> None:
    """Train as the mini model's card describes: a standard ViT with Adam in fp32, on stored features."""
    model = timm.models.VisionTransformer(int(image_size), 16, num_classes=512, embed_dim=240, depth=12, num_heads=4)
    model.to(device)
    dataset = CaptionTableDataset(table_path, open_clip.image_transform(int(image_size), is_train=False))
    teacher_features = F.normalize(torch.randn(len(dataset), 512, device=device))
    optimizer = torch.optim.Adam(model.parameters())
    batch_indices = torch.randint(len(dataset), (int(step_count), int(batch_size))).tolist()
    start_time = time.perf_counter()
    for images, indices in DataLoader(dataset, batch_sampler=batch_indices, num_workers=int(worker_count)):
        logits = F.normalize(model(images.to(device))) @ teacher_features[indices].T / 0.07
        labels = torch.arange(len(indices), device=device)
        ((F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        print_rate(len(images), start_time)
        start_time = time.perf_counter()


if __name__ == "__main__":
    loops: dict[str, Any] = {"extract": extract_features, "mini": train_mini}
    loops[sys.argv[1]](*sys.argv[2:])
