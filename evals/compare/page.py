"""A comparison's HTML page: its table, and the worst queries with the teacher's and the student's results."""

from base64 import b64encode
from collections.abc import Sequence

import numpy as np

from loopclip.evals.compare.catalog import Catalog
from loopclip.evals.compare.comparison import QuerySet, slice_by_query_set
from loopclip.evals.compare.index_file import IndexFile
from loopclip.evals.compare.search import IndexResults, SearchResults
from loopclip.runtime.html_templates import create_html_environment
from loopclip.runtime.splits import MIN_EVAL_IMAGES
from loopclip.runtime.sql import Row

WORST_QUERY_COUNT = 5
MAX_SHOWN_RESULTS = 10


def render_page(
    model_name: str,
    index: IndexFile,
    catalog: Catalog,
    query_sets: Sequence[QuerySet],
    results: SearchResults,
    recall_rows: Sequence[Row],
) -> str:
    """Return the self-contained page for `results`. An item that has no image in `catalog` is shown by its key."""
    sections: list[Row] = []
    for query_set, query_slice in slice_by_query_set(query_sets):
        for index_name, index_results in results.by_index.items():
            k = min(max(row["k"] for row in recall_rows), index_results.item_count - 1)
            if k:
                queries = _find_worst_queries(query_set, query_slice, index_results, k)
                sections.append({"query": query_set.kind, "index": index_name, "k": k, "queries": queries})

    queries = [query for section in sections for query in section["queries"]]
    items = [item for query in queries for item in query["teacher"] + query["student"]]
    keys = index.read_keys(catalog.key_column) if catalog.key_column else None
    shown_indices = np.flatnonzero(np.isin(catalog.rows, [item["row"] for item in items]))
    row_to_image = dict(zip(catalog.rows[shown_indices].tolist(), shown_indices.tolist(), strict=True))
    for item in items:
        item["label"] = (keys and keys[item["row"]].as_py()) or f"row {item['row']}"
        item["image_index"] = row_to_image.get(item["row"])
    jpegs = catalog.encode_thumbnails({entry["image_index"] for entry in queries + items} - {None})
    environment = create_html_environment("loopclip.evals.compare")
    return environment.get_template("page.html").render(
        model_name=model_name,
        index_name=index.path.name,
        rows=recall_rows,
        sections=sections,
        thumbnails={image_index: b64encode(jpeg).decode() for image_index, jpeg in jpegs.items()},
        min_query_count=MIN_EVAL_IMAGES,
    )


def _find_worst_queries(query_set: QuerySet, query_slice: slice, results: IndexResults, k: int) -> list[Row]:
    """Return the queries that lose the most of the teacher's first `k` results, and each model's results for them."""
    is_hit = results.mark_hits(k)[query_slice]
    # Among equal recalls, a query whose first result changed is the worse.
    hit_scores = is_hit.sum(1) + results.mark_hits(1)[query_slice, 0] / 2
    shown_count = min(k, MAX_SHOWN_RESULTS)
    queries = []
    for query_index in hit_scores.argsort(stable=True)[:WORST_QUERY_COUNT].tolist():
        if hit_scores[query_index] > k:
            break
        teacher_rows = results.teacher.rows[query_slice][query_index, :k].tolist()
        student_rows = results.student.rows[query_slice][query_index, :k].tolist()
        student_items = zip(student_rows, is_hit[query_index].tolist(), strict=True)
        queries.append(
            {
                "label": query_set.labels[query_index],
                "image_index": query_set.image_indices[query_index] if query_set.image_indices else None,
                "hit_count": int(is_hit[query_index].sum()),
                "teacher": [{"row": row, "is_shared": row in student_rows} for row in teacher_rows[:shown_count]],
                "student": [{"row": row, "is_shared": is_shared} for row, is_shared in student_items][:shown_count],
            }
        )
    return queries
