"""Loss presets: the named sets of term weights that `--arm` selects."""

LOSS_PRESETS: dict[str, dict[str, float]] = {
    "blend": {"infonce": 0.25, "mse": 1000},
    # clip-vitb-mini-distilled
    "mse": {"mse": 1},
    "infonce": {"infonce": 1},
    "siglip": {"siglip": 1},
    "affinity": {"affinity": 1},
    "infonce-geo": {"infonce": 1, "geo": 0.1},
    "consensus": {"consensus": 1},
    # Recursive CLIP
    "clip": {"clip": 1},
    "fd": {"clip": 1, "fd": 2000},
    "crd": {"clip": 1, "crd": 1},
    "icl": {"clip": 1, "icl": 1},
    "am": {"clip": 1, "am": 2000},
    "clipkd": {"clip": 1, "crd": 1, "icl": 1, "fd": 2000},
    "rclip": {"clip": 1, "crd": 1, "fd": 10_000},
}
