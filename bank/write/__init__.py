"""Creating and updating banks: feature extraction, splits, revisions and repair. Start at `build.py`."""
