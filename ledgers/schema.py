"""The ledger's columns. They are declared, because types inferred from a sample of rows lose data."""

FORMAT_VERSION = 1

RECALL_K_VALUES = (1, 5, 10)
METRIC_NAMES = (
    "zero_shot",
    "zero_shot_top5",
    *(f"{direction}_r{k}" for direction in ("i2t", "t2i") for k in RECALL_K_VALUES),
    "index_t2i_r1",
    "knn",
    "index_overlap",
    "text_overlap",
    "index_text_overlap",
    "centred_cos",
    "agree_cos",
    "eff_rank",
)
# Each metric has a column for each of these embedders.
METRIC_PREFIXES = {
    "student": "",  # in its own embedding basis
    "rotated": "rotated_",  # after Procrustes alignment to the teacher
    "teacher": "teacher_",
    "constant": "constant_",  # the constant baseline: the teacher's mean embedding for every input
    "untrained": "floor_",  # the random-initialization baseline: the student's architecture with random weights
}
STANDARD_ERROR_PREFIX = "se_"  # of the student as it is loaded, which may be aligned
# A data set's primary metric, the column `headline`, is the first on which the teacher clearly beats the constant.
PRIMARY_METRICS = ("zero_shot", "i2t_r1", "knn", "index_overlap")
TEXT_PRIMARY_METRICS = ("index_t2i_r1", "zero_shot", "index_text_overlap")  # on images, if only a text tower trained
# With --queries it is the overlap of their results: among the student's images, or the teacher's for a text tower.
QUERY_PRIMARY_METRICS = ("text_overlap", "index_text_overlap")
ALL_PRIMARY_METRICS = tuple(dict.fromkeys(PRIMARY_METRICS + TEXT_PRIMARY_METRICS + QUERY_PRIMARY_METRICS))
# In an index of which the student embedded a random half: that half's fraction of the first results, minus 0.5.
MIXED_GAP_COLUMNS = ("mixed_gap_image", "mixed_gap_text")
LOSS_COLUMN_PREFIX = "loss_"  # each loss term of a run has a column
LOSS_VERSION_SEPARATOR = "@"  # separates a custom term's name from the hash of its code, which its column omits
# These terms always have a column, even if no run uses them.
_DECLARED_LOSS_TERMS = ("mse", "infonce", "siglip", "affinity", "geo", "consensus", "clip", "fd", "crd", "icl", "am")


def _declare_columns(sql_type: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), sql_type)


COLUMNS = {
    # every row
    **_declare_columns("VARCHAR", "run bank teacher recipe arm student text"),
    "seed": "BIGINT",
    **_declare_columns("VARCHAR", "setup kind status"),
    **_declare_columns("BIGINT", "step samples"),
    "seconds": "DOUBLE",
    **_declare_columns("BIGINT", "vision_params text_params width image_size format_version"),
    "time": "TIMESTAMP",
    # start
    **_declare_columns("JSON", "config versions"),
    **_declare_columns("VARCHAR", "parent hardware precision am_layers am_tokens"),
    **_declare_columns("BOOLEAN", "deterministic compiled"),
    "teacher_text_gmacs": "DOUBLE",
    **_declare_columns("BIGINT", "bank_revision train_images train_texts teacher_vision_params teacher_text_params"),
    **_declare_columns("DOUBLE", "vision_gmacs text_gmacs teacher_vision_gmacs reuse bar_score bar_params"),
    # end: the latency for one image and for one text, on the machine that trained the run
    **_declare_columns("DOUBLE", "vision_ms teacher_vision_ms text_ms teacher_text_ms"),
    # end: `centred_cos` on training data and on held-out data, and what would improve the student most
    **_declare_columns("DOUBLE", "train_centred_cos holdout_centred_cos"),
    "advice": "VARCHAR",
    # train
    **_declare_columns("DOUBLE", "lr loss"),
    **{LOSS_COLUMN_PREFIX + term: "DOUBLE" for term in _DECLARED_LOSS_TERMS},
    # eval and eval_only
    "dataset": "VARCHAR",
    **_declare_columns("BIGINT", "images captions classes loops frame_pairs"),
    **{prefix + metric: "DOUBLE" for prefix in METRIC_PREFIXES.values() for metric in METRIC_NAMES},
    **{STANDARD_ERROR_PREFIX + metric: "DOUBLE" for metric in (*METRIC_NAMES, "kept") if metric != "eff_rank"},
    **{prefix + name: "DOUBLE" for prefix in ("", STANDARD_ERROR_PREFIX) for name in MIXED_GAP_COLUMNS},
    **_declare_columns("BIGINT", "floor_images index_images index_neighbours text_queries text_neighbours"),
    **_declare_columns("VARCHAR", "query_source headline"),
    "kept": "DOUBLE",
    "keeps_rotation": "BOOLEAN",
    # `eval --loops` gives every looped phase one count, so `loops` may equal the trained one while a phase differs.
    "schedule_changed": "BOOLEAN",
    "worst_keys": "VARCHAR[]",
    "worst_cos": "DOUBLE[]",
    "layers": "BIGINT[]",
    "layer_cka": "DOUBLE[]",
    "bar": "VARCHAR",
    # adaptations: `task` and `base` on every row, and the rest on `adapt` rows
    **_declare_columns("VARCHAR", "task base metric forgotten"),
    **_declare_columns("BIGINT", "trainable_params shots"),
    **_declare_columns("DOUBLE", "score_before score_after se_score_before se_score_after"),
}
