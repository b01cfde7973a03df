"""Nearest-neighbor search of the teacher embeddings that a bank stores."""

from loopclip.bank.query import connect_to_bank
from loopclip.bank.store.reader import Bank
from loopclip.runtime.sql import Row

MAX_RESULT_COUNT = 2**40  # more rows than any bank has, and within DuckDB's range for LIMIT
NEAREST_IMAGES_QUERY = """
    SELECT key, score, split, label, text AS caption
    FROM (
        SELECT key, array_cosine_similarity(embedding, $query::FLOAT[{dimensions}]) AS score
        FROM image_embeddings WHERE view = 0 ORDER BY score DESC, key LIMIT $top
    )
    JOIN (SELECT key, split, label FROM samples) USING (key)
    LEFT JOIN (FROM captions WHERE number = 0) USING (key)
    ORDER BY score DESC, key"""


def find_nearest_images(bank: Bank, embedding: list[float], top: int) -> list[Row]:
    """Return the `top` images of `bank` with the highest cosine similarity to `embedding`."""
    query = NEAREST_IMAGES_QUERY.format(dimensions=bank.teacher.embed_dim)
    parameters = {"query": embedding, "top": min(top, MAX_RESULT_COUNT)}
    with connect_to_bank(bank, query) as connection:
        return connection.sql(query, params=parameters).to_arrow_table().to_pylist()
