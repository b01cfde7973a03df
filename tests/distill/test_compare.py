"""`compare`, against a brute-force search of the embeddings that `embed` writes."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

import loopclip
from loopclip.evals.compare import index_file
from loopclip.evals.compare.index_checks import check_paired_embeddings
from loopclip.evals.compare.index_file import IndexFile
from loopclip.evals.compare.key_matching import match_keys
from loopclip.evals.compare.search import QueryEmbeddings, StudentItems, search_indexes
from loopclip.evals.mixed_index import compute_mixed_gaps

QUERIES = [f"a {color} {shape}" for color in ("red", "green", "blue") for shape in ("circle", "square", "<b>star")]


def read_embeddings(path):
    table = pq.read_table(path)
    return table["key"].to_pylist(), np.array(table["embedding"].to_pylist())


def write_index(path, **columns):
    pq.write_table(pa.table(columns), path)
    return path


def compute_recall(scores, teacher_scores, k):
    pairs = zip(np.argsort(-scores)[:, :k], np.argsort(-teacher_scores)[:, :k], strict=True)
    recalls = [len(set(actual) & set(expected)) / k for actual, expected in pairs]
    return pytest.approx((np.mean(recalls), np.std(recalls, ddof=1) / len(recalls) ** 0.5), abs=1e-6)


@pytest.fixture(scope="module")
def home(varied_bank, scenes, tmp_path_factory):
    """A workspace with the run `student`, queries, and both models' embeddings of them and of the test scenes."""
    home = tmp_path_factory.mktemp("compare")
    shutil.copytree(varied_bank.root, home / "banks" / varied_bank.name)
    (home / "queries.txt").write_text("\n".join(QUERIES))
    loopclip.distill(student="2b2i", steps=4, batch_size=16, name="student", home=home, device="cpu")
    for model in ("teacher", "student"):
        loopclip.embed(model, scenes / "test", out=home / f"{model}.parquet", home=home, device="cpu")
    loopclip.embed("teacher", texts=home / "queries.txt", out=home / "texts.parquet", home=home, device="cpu")
    return home


@pytest.fixture
def compare(home, scenes, tmp_path):
    def compare_student(model="student", **overrides):
        defaults = {"index": home / "teacher.parquet", "data": scenes / "test", "queries": home / "queries.txt"}
        defaults |= {"k": (1, 5), "out": tmp_path / "page.html", "home": home, "device": "cpu"}
        rows = loopclip.compare(model, **defaults | overrides)
        return {(row["query"], row["index"], row["k"]): row for row in rows}

    return compare_student


def test_recalls_equal_brute_force_search(compare, home, tmp_path, monkeypatch):
    monkeypatch.setattr(index_file, "BATCH_ROW_COUNT", 7)
    rows = compare()
    keys, teacher = read_embeddings(home / "teacher.parquet")
    _, student = read_embeddings(home / "student.parquet")
    _, texts = read_embeddings(home / "texts.parquet")
    own_penalty = 9 * np.eye(len(keys))
    searches = {
        ("text", "student"): (texts @ student.T, texts @ teacher.T),
        ("image", "teacher"): (student @ teacher.T - own_penalty, teacher @ teacher.T - own_penalty),
        ("image", "student"): (student @ student.T - own_penalty, teacher @ teacher.T - own_penalty),
    }
    assert len(rows) == 12
    for (query, index), scores in searches.items():
        for k in (1, 5):
            row = rows[query, index, k]
            assert (row["recall"], row["se_recall"]) == compute_recall(*scores, k)
    assert rows["text", "student", 5]["recall"] < rows["text", "mixed", 5]["recall"] < 1
    assert rows["text", "teacher", 5]["recall"] == 1
    expected_gap = compute_mixed_gaps(*map(torch.tensor, (texts, teacher, student))).mean().item()
    assert rows["text", "mixed", 1]["mixed_gap"] == pytest.approx(expected_gap, abs=1e-4)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "data:image/jpeg" in page
    assert "<b>star" not in page


def test_index_saved_another_way_gives_same_rows(compare, home, tmp_path):
    keys, teacher = read_embeddings(home / "teacher.parquet")
    paths = [f"C:\\photos\\{key}" for key in keys] + ["failed.png"]
    vectors = [[list(vector * (1 + index))] for index, vector in enumerate(teacher)] + [None]
    (tmp_path / "shards").mkdir()
    for name, part in (("a", slice(15)), ("b", slice(15, None))):
        write_index(tmp_path / "shards" / f"{name}.parquet", vector=vectors[part], sku=paths[part], id=range(41)[part])
    assert compare(index=tmp_path / "shards") == compare()


def test_partial_data_restricts_only_student_and_mixed_indexes(compare, scenes, tmp_path):
    (tmp_path / "some").mkdir()
    for path in sorted((scenes / "test").iterdir())[:12]:
        shutil.copy(path, tmp_path / "some")
    rows = compare(data=tmp_path / "some", k=(1, 20))
    assert [rows["image", index, 1]["items"] for index in ("teacher", "student", "mixed")] == [40, 12, 12]
    assert rows["image", "student", 20]["recall"] is None


def test_export_without_its_run_needs_teacher_only_for_texts(compare, home, varied_teacher, tmp_path):
    export = loopclip.export("student", out=tmp_path / "export", towers="vision", home=home)
    expected = compare()
    assert compare(export, home=tmp_path, teacher=varied_teacher) == expected
    assert compare(export, home=tmp_path, queries=None)["image", "student", 5] == expected["image", "student", 5]
    with pytest.raises(loopclip.UserError, match="--teacher"):
        compare(export, home=tmp_path)
    with pytest.raises(loopclip.UserError, match="itself embedded"):
        compare(export, home=tmp_path, queries=None, index=home / "student.parquet")


def test_export_ignores_other_teachers_run_of_same_name(compare, home, train, tmp_path):
    export = loopclip.export("student", out=tmp_path / "export", towers="vision", home=home)
    train(name="student", steps=0)
    assert compare(export, home=tmp_path, queries=None) == compare(export, queries=None)


def test_queries_exclude_texts_that_text_tower_trained_on(compare, home, varied_bank, tmp_path):
    text_run = loopclip.distill(
        bank=varied_bank.root, recipe="text", text_speedup=1, steps=1, batch_size=16, home=tmp_path, device="cpu"
    )
    shutil.copytree(home / "runs/student", tmp_path / "runs/student")
    pair = loopclip.export("student", text_run=text_run, out=tmp_path / "pair", home=tmp_path)
    captions = loopclip.bank_sql(
        "SELECT text FROM captions JOIN samples USING (key) GROUP BY text HAVING bool_and(split = 'train') LIMIT 3",
        bank=varied_bank.root,
    )
    path = tmp_path / "queries.txt"
    path.write_text("\n".join([row["text"] for row in captions] + ["an unseen zebra", "an unseen piano"]))
    for model in (text_run, pair):
        assert compare(model, queries=path, home=tmp_path)["text", "teacher", 1]["queries"] == 2
    path.write_text(captions[0]["text"])
    with pytest.raises(loopclip.UserError, match="trained on every line"):
        compare(pair, queries=path, home=tmp_path)


@pytest.mark.parametrize("seed", range(5))
def test_other_images_are_told_from_students_index_in_narrow_domain(seed):
    torch.manual_seed(seed)
    teacher, other_images = F.normalize(1 + 0.15 * torch.randn(2, 5, 64), dim=2)  # every cosine is near 0.98
    student = F.normalize(0.3 * teacher + 0.7 * teacher.mean(0), dim=1)
    check_paired_embeddings(teacher.half().float(), student, teacher)
    with pytest.raises(loopclip.UserError, match="a student's embeddings"):
        check_paired_embeddings(student, student, teacher)
    with pytest.raises(loopclip.UserError, match="other images"):
        check_paired_embeddings(other_images, student, teacher)


def test_wrong_index_is_rejected(compare, home, tmp_path):
    keys, teacher = read_embeddings(home / "teacher.parquet")
    for embeddings, message in ((teacher[:, :8], "8 values"), (teacher[:, ::-1], "another model")):
        index = write_index(tmp_path / "index.parquet", key=keys, embedding=embeddings.tolist())
        with pytest.raises(loopclip.UserError, match=message):
            compare(index=index)
    for index, message in (("student.parquet", "itself embedded"), ("queries.txt", "as Parquet")):
        with pytest.raises(loopclip.UserError, match=message):
            compare(index=home / index)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_index_file_reads_each_list_type(dtype, tmp_path):
    values = np.array([[3, 4], [0, 0], [np.nan, 1], [-2, 0]], dtype)
    fixed = pa.FixedSizeListArray.from_arrays(values.ravel(), 2)
    large = pa.LargeListArray.from_arrays(range(0, 9, 2), values.ravel())
    for column in (fixed, large, pa.FixedShapeTensorArray.from_numpy_ndarray(values)):
        index = IndexFile(write_index(tmp_path / "index.parquet", vector=column), 2, None, None)
        expected = torch.tensor([[0.6, 0.8], [0, 0], [0, 0], [-1, 0]])
        torch.testing.assert_close(torch.cat(list(index.iterate_embeddings())), expected)


@pytest.mark.parametrize(
    ("index_keys", "expected"),
    [
        (["/srv/dog/2.jpg", "/srv/dog/1.jpg", "/srv/cat/1.jpg"], [2, 1, 0]),
        (["1.jpg", "2.jpg", "3.jpg"], [-1, -1, 1]),  # two images have the filename 1.jpg
        ([7, 2, 9], [-1, -1, 1]),
        ([30, 10, 20], [1, 2, 0]),
    ],
)
def test_keys_match_by_path_suffix_or_id(index_keys, expected, tmp_path):
    index = IndexFile(write_index(tmp_path / "index.parquet", id=index_keys, vector=[[1.0]] * 3), 1, None, None)
    image_keys = pa.array(["cat/1.jpg", "dog/1.jpg", "dog/2.jpg"])
    assert match_keys(index, image_keys, {"id": pa.array(["10", "20", "30"])}).rows.tolist() == expected


def test_copy_of_teachers_result_is_a_hit(tmp_path):
    teacher = torch.tensor([[1.0, 0], [1, 0], [0, 1]])
    queries = QueryEmbeddings(teacher[:1], teacher[:1], torch.tensor([-1]))
    for preferred_row, is_hit in enumerate([True, True, False]):
        with (tmp_path / "items").open("w+b") as file:
            items = StudentItems(file, np.arange(3), 2)
            for row in range(3):
                items.write_embedding(row, teacher[0 if row == preferred_row else 2])
            results = search_indexes(queries, [teacher], items, 1, torch.device("cpu"))
        assert results.by_index["student"].mark_hits(1).item() == is_hit


def test_image_query_does_not_retrieve_its_own_copies(tmp_path):
    teacher = torch.tensor([[1.0, 0], [1, 0], [0, 1], [0.6, 0.8]])
    queries = QueryEmbeddings(teacher[:1], teacher[:1], torch.tensor([0]))
    with (tmp_path / "items").open("w+b") as file:
        items = StudentItems(file, np.arange(4), 2)
        for row in range(4):
            items.write_embedding(row, teacher[row])
        results = search_indexes(queries, [teacher], items, 1, torch.device("cpu"))
    first_rows = {
        name: (index_results.student.rows.item(), index_results.teacher.rows.item())
        for name, index_results in results.by_index.items()
    }
    assert first_rows == {"teacher": (3, 3), "student": (3, 3), "mixed": (3, 3)}


def test_later_eval_with_queries_reaches_final_and_model_card(home, tmp_path):
    rows = loopclip.evaluate("student", queries=home / "queries.txt", home=home)
    assert {row["headline"] for row in rows} == {"text_overlap"}
    assert loopclip.ledger_sql("SELECT DISTINCT headline FROM final", home=home) == [{"headline": "text_overlap"}]
    card = (loopclip.export("student", out=tmp_path, towers="vision", home=home) / "README.md").read_text("utf-8")
    assert "too few queries (9)" in card
    assert f"{rows[-1]['text_overlap']:.4f}" in card


def test_eval_with_other_schedule_reaches_neither_final_nor_model_card(train, bank, tmp_path):
    run = train(student="1b3i+1b2i", steps=1)
    rows = loopclip.evaluate(run, loops=[3], bank=bank.root, home=tmp_path)
    assert rows[-1]["loops"] == run.scores[-1]["loops"]
    assert loopclip.ledger_sql("SELECT DISTINCT kind FROM final", home=tmp_path) == [{"kind": "eval"}]
    card = (loopclip.export(run, out=tmp_path / "export", towers="vision") / "README.md").read_text("utf-8")
    assert f"{run.scores[-1]['centred_cos']:.4f}" in card
    assert f"{rows[-1]['centred_cos']:.4f}" not in card
