"""Constants of evaluation splits that both banks and ledgers use."""

TEXTS_SPLIT = "texts"  # the split of held-out texts, and the `query_source` of any set of texts instead of images
MIN_EVAL_IMAGES = 30  # with fewer, the standard error itself is unreliable
