"""Keywords of `distill` whose training step must be captured as a CUDA graph."""

CAPTURED_SETTINGS = {
    "default": {"student": "auto"},
    "paper": {"recipe": "paper", "width": 16, "text": "1b2i", "micro_batch": 16},
    "mini": {"recipe": "mini", "width": 16, "patch_size": 8, "image_size": 32},
    "text": {"recipe": "text", "student": "frozen", "text_speedup": 2},
    "layers": {"width": 16, "loss": "am=1,icl=1,infonce=1,siglip=1,affinity=1"},
}
