"""clip_benchmark's command line, with timm's accuracy in place of its own, which fails on a recent NumPy."""

from clip_benchmark import cli
from clip_benchmark.metrics import zeroshot_classification
from timm.utils import accuracy
from torch import Tensor


def compute_topk_accuracy(logits: Tensor, labels: Tensor, topk: tuple[int, ...]) -> list[float]:
    return [percent.item() / 100 for percent in accuracy(logits, labels, topk)]


if __name__ == "__main__":
    zeroshot_classification.accuracy = compute_topk_accuracy
    cli.main()
