"""Tables of image paths: CSV dialects, quoting, JSON Lines, and error messages."""

import json

import pytest

from loopclip.runtime.errors import UserError
from tests.bank.source_files import open_sources

EXPECTED_CAPTIONS = {"a.jpg": ("one", "three"), "b.jpg": ("NA",)}


@pytest.fixture
def read_table(tmp_path):
    """Return a function that writes a table beside some images, and returns its records."""
    for name in ("a.jpg", "b.jpg", "c.jpg", "007"):
        (tmp_path / name).write_bytes(b"pixels")

    def read_table(text, name="table.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        source = open_sources(tmp_path / name, **options)[""]
        records = list(source.iterate_records())
        assert len(records) == source.image_count
        return records

    return read_table


def get_captions(records):
    return {record.key: record.captions for record in records}


@pytest.mark.parametrize(
    "text",
    [
        "image,caption\na.jpg,one\nb.jpg,NA\na.jpg,three",
        "\ufeffFile Name;TEXT\r\na.jpg;one\r\n;\r\n\r\nb.jpg;NA\r\n./a.jpg;three\r\n",
        "My images, March\n\nfilepath\ttitle\na.jpg\tone\nb.jpg\tNA\na.jpg\tthree\n",
        'sep=|\n"caption"|"image"\n"one"|"a.jpg"\n"NA"|"b.jpg"\n"three"|"a.jpg"\n',
        ",image, caption,\r0,a.jpg, one,\r1,b.jpg, NA,\r2,a.jpg, three,\r",
        "image,caption\na.jpg,one\nimage,caption\nb.jpg,NA\na.jpg,three\n",
        "a.jpg\tone\nb.jpg\tNA\na.jpg\tthree\n",
        "image,caption\na.jpg,one\nb.jpg,NA\nSubtotal,\na.jpg,three\nGrand Total,3\n",
    ],
)
def test_csv_dialects_give_same_records(read_table, text):
    assert get_captions(read_table(text)) == EXPECTED_CAPTIONS


@pytest.mark.parametrize("row_format", ["{image},{caption}", "{caption},{image}", "{image}\t{caption}\t{id}"])
@pytest.mark.parametrize(
    "texts",
    [('"open', "plain", 'a 12"'), ('"open', '"again', "plain"), ('"Hi" he said', '5" nail', '"'), ("x", "y", '"z')],
)
def test_stray_quotes_never_merge_rows(read_table, row_format, texts):
    expected = dict(zip(("a.jpg", "b.jpg", "c.jpg"), texts, strict=True))
    rows = [
        row_format.format(image=image, caption=text, id=1) for image, text in {"image": "caption", **expected}.items()
    ]
    assert get_captions(read_table("\n".join(rows))) == {image: (text,) for image, text in expected.items()}


@pytest.mark.parametrize("row_format", ["{image},{caption}", "{caption},{image}"])
def test_quoted_cell_keeps_commas_quotes_and_newlines(read_table, row_format):
    cells = {"image": "caption", "a.jpg": '"one, ""two""\n\nthree"', "b.jpg": "x"}
    text = "\n".join(row_format.format(image=image, caption=cell) for image, cell in cells.items())
    assert get_captions(read_table(text)) == {"a.jpg": ('one, "two"\n\nthree',), "b.jpg": ("x",)}


def test_unquoted_commas_stay_in_trailing_caption(read_table):
    assert get_captions(read_table("image,caption\na.jpg,red, white, and blue\n")) == {
        "a.jpg": ("red, white, and blue",)
    }


def test_column_options_select_columns_and_ids_stay_text(read_table):
    (record,) = read_table("photo,alt,id,note\n007,null,007,\n", image_column="Photo", caption_column="alt")
    assert (record.key, record.captions, record.columns) == ("007", ("null",), {"id": "007", "note": None})


def test_summary_row_is_skipped_but_class_named_total_is_kept(read_table):
    records = read_table("label,image\ntotal,a.jpg\npartial,b.jpg\nTotal,2\n")
    assert {record.key: record.label for record in records} == {"a.jpg": 1, "b.jpg": 0}


def test_missing_image_still_gives_record(read_table, tmp_path):
    records = read_table(f"image,caption\n{tmp_path}/a.jpg,x\nsub\\gone.jpg,y\n")
    assert [(record.key, record.image) for record in records] == [
        (key, tmp_path / key) for key in ("a.jpg", "sub/gone.jpg")
    ]


def test_json_lines_columns_have_one_type(read_table):
    rows = [
        {"file_name": "a.jpg", "text": ["one", "three"], "score": 1, "id": 7},
        {"file_name": "b.jpg", "Text": "NA", "score": 0.5, "id": "007", "late": [1], "cut": "\ud83d"},
    ]
    records = read_table("\n\n".join(map(json.dumps, rows)), "table.jsonl")
    assert get_captions(records) == EXPECTED_CAPTIONS
    assert repr(records[0].columns) == repr({"score": 1.0, "id": "7", "late": None, "cut": None})
    assert records[1].columns == {"score": 0.5, "id": "007", "late": "[1]", "cut": "\\ud83d"}


def test_integer_labels_sort_by_value(read_table):
    assert [record.label for record in read_table("image,label\na.jpg,10\nb.jpg,2.0\nc.jpg,\n")] == [1, 0, None]


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("t.csv", "image,caption,id\na.jpg,x,1\nb.jpg,x, y,2\n", "line 3 has 4 cells"),
        ("t.csv", "image,caption\na.jpg,first\nsecond line\n", "line 3 is not a row"),
        ("t.csv", "image,caption\na.jpg,x\n,y\n", "line 3: there is no image path"),
        ("t.csv", "image,caption,Caption\na.jpg,x,y\n", "line 1: two columns"),
        ("t.csv", "photo,alt\nz,x\n", "none of 'photo', 'alt' names an image"),
        ("t.csv", "image,caption\nelsewhere.jpg,x\n", "Pass --images"),
        ("t.csv", "image,caption\nhttps://example.invalid/a.jpg,x\n", "line 2: the image is a URL"),
        ("t.csv", "image,label\na.jpg,cat\na.jpg,dog\n", "one label an image"),
        ("t.csv", "image,label\na.jpg,cat\nb.jpg,Cat\n", "Spell each class one way"),
        ("t.csv", "image,caption\n", "holds no images"),
        ("t.csv", "image,caption\na.jpg,café\n".encode("cp1252"), "Save it as UTF-8"),
        pytest.param("t.csv", "image,caption\na.jpg," + "x" * 10**6, "line 2 is over", id="long-line"),
        ("t.jsonl", '{"image": "a.jpg"}\n{"image": ', "line 2"),
        ("t.jsonl", '{"image": "a.jpg", "text": {"en": "x"}}', "line 1: the caption is neither"),
        ("t.parquet", "not parquet", "as Parquet"),
        ("t.xlsx", "PK", "spreadsheet as CSV"),
    ],
)
def test_invalid_table_error_names_cause(read_table, name, text, expected_message):
    with pytest.raises(UserError, match=expected_message):
        read_table(text, name)
