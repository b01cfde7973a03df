"""Data sets in commonly published layouts: splits, annotations, ids and shards. All are synthetic."""

import json
import random
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from loopclip.bank.query import bank_sql
from loopclip.bank.sources import SourceOptions, class_names, image_folder_reader, tables
from loopclip.bank.write.inputs import open_inputs
from loopclip.bank.write.preview import preview_bank
from loopclip.runtime.errors import UserError
from tests.bank.source_files import get_annotations, open_sources, write_files, write_tar


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "set"


def read_annotations(path, **options):
    """Map each split and key of the source at `path` to the class name, if there is one, and the captions."""
    annotations = {}
    for split, source in open_sources(path, **options).items():
        records = list(source.iterate_records())
        assert len(records) == source.image_count
        assert [record.key for record in source.iterate_records(source.image_count - 1)] == [records[-1].key]
        annotations[split] = {record.key: get_annotations(source, record) for record in records}
    return annotations


def count_images(path, **options):
    return {split: len(rows) for split, rows in read_annotations(path, **options).items()}


def parse_suggested_options(message):
    """Return the command-line options that `message` suggests, as keywords for `read_annotations`."""
    text = message[re.search("[Pp]ass --", message).start() :].splitlines()[0].removesuffix(".")
    arguments = shlex.split(text)[1:]
    options = {flag[2:].replace("-", "_"): value for flag, value in zip(arguments[::2], arguments[1::2], strict=True)}
    return {"path" if name == "data" else name: value for name, value in options.items()}


@pytest.mark.parametrize("source_format", ["csv", "jsonl", "json", "parquet", "embedded", "tar"])
def test_split_column_assigns_splits_and_rejects_unknown_values(root, source_format):
    def write_source(values):
        rows = [{"image": f"{index}.jpg", "Split": value} for index, value in enumerate(values)]
        write_files(root, [row["image"] for row in rows])
        path = root / f"rows.{'parquet' if source_format == 'embedded' else source_format}"
        if source_format == "tar":
            sidecars = {f"{index}.json": json.dumps({"split": value}) for index, value in enumerate(values)}
            return write_tar(path, {row["image"]: "x" for row in rows} | sidecars)
        if path.suffix == ".parquet":
            pixels = {"image": b"x"} if source_format == "embedded" else {}
            pq.write_table(pa.Table.from_pylist([row | pixels for row in rows]), path)
        else:
            lines = ["image,Split", *(",".join(row.values()) for row in rows)]
            texts = {"csv": "\n".join(lines), "jsonl": "\n".join(map(json.dumps, rows)), "json": json.dumps(rows)}
            path.write_text(texts[source_format])
        return path

    rng = random.Random(0)
    split_by_alias = {"train": "train", " Training": "train", "dev": "val", "val2017": "val", "TEST": "test"}
    values = rng.choices(list(split_by_alias), k=40)
    annotations = read_annotations(write_source(values))
    actual = {int(re.findall(r"\d+", key)[-1]): split for split, rows in annotations.items() for key in rows}
    assert actual == {index: split_by_alias[value] for index, value in enumerate(values)}
    for unknown_value in ("2", "", "query"):
        path = write_source(["train", unknown_value])
        with pytest.raises(UserError, match="unclear whether to train") as error_info:
            read_annotations(path)
        assert count_images(path, **parse_suggested_options(str(error_info.value))) == {"": 2}


@pytest.mark.parametrize(
    "text",
    [
        "image,subset\na.jpg,train\nb.jpg,test",
        "image,is_train\na.jpg,1\nb.jpg,0",
        "image,caption\ntrain/c.jpg,x\ntest/d.jpg,y",
        "a.jpg\ttrain\nb.jpg\ttest",
    ],
)
def test_table_splits_are_inferred_without_split_column(root, text):
    write_files(root, ["a.jpg", "b.jpg", "train/c.jpg", "test/d.jpg"], {"t.csv": text})
    assert count_images(root / "t.csv") == {"train": 1, "test": 1}


def test_rows_marked_test_are_excluded_from_training_despite_file_name(root):
    write_files(
        root, ["a.jpg", "b.jpg"], {"train.csv": "image,split\na.jpg,test", "test.csv": "image,split\nb.jpg,train"}
    )
    with pytest.raises(UserError, match="two test splits"):
        read_annotations(root)
    with pytest.raises(UserError, match="has only test images"):
        open_inputs(root / "train.csv", {}, None, SourceOptions())


@pytest.mark.parametrize(
    ("train_pattern", "other_pattern", "split"),
    [
        ("training_set/{}", "test_set/{}", "test"),
        ("train/{}", "dev/{}", "val"),
        ("train2017/{}", "val2017/{}", "val"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}", "test"),
        ("TrainSet/{}", "testset/{}", "test"),
        ("{}/train", "{}/test", "test"),
        ("pack/images/train/{}", "pack/images/val/{}", "val"),
    ],
)
def test_directory_names_define_splits(root, train_pattern, other_pattern, split):
    write_files(
        root, [f"{pattern.format(name)}/1.jpg" for pattern in (train_pattern, other_pattern) for name in ("cat", "dog")]
    )
    classes = {name: list(rows.values()) for name, rows in read_annotations(root).items()}
    assert classes == {"train": [["cat"], ["dog"]], split: [["cat"], ["dog"]]}


def test_class_names_containing_split_words_are_not_splits(root):
    write_files(root, ["train/1.jpg", "train_station/1.jpg", "test_tube/1.jpg", "bullet_train/1.jpg", "bus/1.jpg"])
    assert count_images(root) == {"": 5}


@pytest.mark.parametrize(
    "names",
    [
        "cat/1.jpg dog/1.jpg test/1.jpg",
        "train/1.jpg public_test/1.jpg",
        "train/a/1.jpg train/b/1.jpg unseen/a/1.jpg unseen/b/1.jpg",
        "a/1.jpg b/1.jpg c/1.jpg train/1.jpg val/1.jpg",
        "new/train/1.jpg new/test/1.jpg old/1.jpg",
    ],
)
def test_ambiguous_split_directories_are_rejected(root, names):
    with pytest.raises(UserError, match="unclear which are splits") as error_info:
        read_annotations(write_files(root, names.split()))
    assert count_images(root, **parse_suggested_options(str(error_info.value))) == {"": len(names.split())}


def test_split_lists_keep_directory_classes(root):
    lists = {"meta/train.txt": "pie/1\nsoup/3\n", "meta/test.txt": "pie/2\n", "meta/classes.txt": "pie\nsoup\n"}
    write_files(root, ["images/pie/1.jpg", "images/pie/2.jpg", "images/soup/3.jpg"], lists)
    train = {"images/pie/1.jpg": ["pie"], "images/soup/3.jpg": ["soup"]}
    assert read_annotations(root) == {"train": train, "test": {"images/pie/2.jpg": ["pie"]}}


def test_symlink_cycles_are_not_followed(root):
    write_files(root, ["train/cat/1.jpg", "train/dog/2.jpg", "test/cat/3.jpg"])
    for link, target in {"train/cat/self": "self", "train/a": "b", "train/b": "a", "train/dog/up": "../.."}.items():
        (root / link).symlink_to(target)
    (root / "again").symlink_to(".")
    assert count_images(root) == {"train": 2, "test": 1}


CLASS_NAMES = [f"name{letter}" for letter in "abcdefghijklmnopqrst"]


@pytest.mark.parametrize(
    ("labels", "lines", "expected"),
    [
        (range(1, 21), CLASS_NAMES, CLASS_NAMES),
        (range(19), CLASS_NAMES, CLASS_NAMES[:19]),
        ([1, 7, 20], CLASS_NAMES, [CLASS_NAMES[0], CLASS_NAMES[6], CLASS_NAMES[19]]),
        ([f"class{index}" for index in range(1, 21)], CLASS_NAMES, CLASS_NAMES),
        ([1, 2], ["id,name", "3,owl", "2,dog", "1,cat"], ["cat", "dog"]),
        (["Zed", "apple"], ["apple\tfruit", "Zed\tletter"], ["letter", "fruit"]),
        ([1, 2], ["1 euro", "2 euro"], ["1 euro", "2 euro"]),
        ([0, 1], ["name,id", "dog,1", "cat,0"], ["cat", "dog"]),
        ([0, 1], ["My classes", "id;name;note", ";;", "0.0;cat;checked", '1.0;"dog; big";'], ["cat", "dog; big"]),
        ([0, 1], ["0 tench, Tinca tinca", "1 goldfish"], ["tench, Tinca tinca", "goldfish"]),
        ([0, 1], ["tench, Tinca tinca", "shark, 2"], ["tench, Tinca tinca", "shark, 2"]),
        ([0, 1, 2], ["id,name", "0,cat", "2,owl"], "has the label '1'"),
        ([0, 1], ["id,group,name", "0,pet,cat", "1,pet,dog"], "several columns"),
        (range(1, 20), CLASS_NAMES, "from 0 or from 1"),
        ([0, 1], ["Class name", "cat", "dog"], "looks like a heading"),
        (["Zed", "apple"], ["x", "y"], "more than one way"),
        (["cat", "dog"], ["dog", "kat"], "in another order"),
    ],
)
def test_class_names_match_labels_or_are_rejected(root, capsys, labels, lines, expected):
    write_files(root, [f"{label}/1.jpg" for label in labels])
    names_path = write_files(root.parent, contents={"names.txt": "\n".join(lines)}) / "names.txt"
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            read_annotations(root, class_names=names_path)
        return
    actual = read_annotations(root, class_names=names_path)[""]
    assert [actual[f"{label}/1.jpg"][0] for label in labels] == expected
    assert f"{labels[0]} = {expected[0]}" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["Photo,Answer\nid,label\na,10\nb,2", "id,label\na,1.000000e+01\nb,2.000000e+00"])
def test_labels_from_spreadsheet_and_numpy_are_parsed(root, text):
    assert read_annotations(write_files(root, ["a.jpg", "b.jpg"], {"t.csv": text}) / "t.csv")[""] == {
        "a.jpg": ["10"],
        "b.jpg": ["2"],
    }


def test_label_variant_with_no_break_space_is_rejected(root):
    write_files(root, ["a.jpg", "b.jpg"], {"t.csv": "image,label\na.jpg,red van\nb.jpg,red\xa0van"})
    with pytest.raises(UserError, match="Spell each class one way"):
        read_annotations(root / "t.csv")


def test_label_minus_one_is_a_class_only_if_other_label_is_one(root):
    write_files(
        root, ["a.jpg", "b.jpg"], {"t.csv": "image,label\na.jpg,-1\nb.jpg,1", "u.csv": "image,label\na.jpg,-1\nb.jpg,0"}
    )
    assert read_annotations(root / "t.csv")[""] == {"a.jpg": ["-1"], "b.jpg": ["1"]}
    assert read_annotations(root / "u.csv")[""] == {"a.jpg": [], "b.jpg": ["0"]}


def test_image_outside_class_directories_is_unlabeled(root):
    assert read_annotations(write_files(root, ["cover.jpg", "a/1.jpg", "b/2.jpg"]))[""] == {
        "a/1.jpg": ["a"],
        "b/2.jpg": ["b"],
        "cover.jpg": [],
    }


CONVERSATION = [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": "a red van"}]
EXPECTED_CAPTIONS = {"007.jpg": ["a red van"], "x.png": ["an owl", "a bird"]}
EXPECTED_LABELS = {"007.jpg": ["van"], "x.png": ["owl"]}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("notes.txt", "007.jpg#0\ta red van\nx.png#0\tan owl\nx.png#1\ta bird", EXPECTED_CAPTIONS),
        ("notes.txt", "007.jpg a red van\nx.png an owl\nx.png a bird", EXPECTED_CAPTIONS),
        ("notes.tsv", "007\ta red van\nx\tan owl\nx\ta bird", EXPECTED_CAPTIONS),
        ("notes.csv", "007.jpg|0|a red van\nx.png|0|an owl\nx.png|1|a bird", EXPECTED_CAPTIONS),
        ("notes.csv", "id,Caption 1,Caption 2\n7,a red van,\nx,an owl,a bird", EXPECTED_CAPTIONS),
        ("notes.csv", "photo,captions\n007.jpg,['a red van']\nx.png,\"['an owl', 'a bird']\"", EXPECTED_CAPTIONS),
        ("notes.json", {"007.jpg": ["a red van"], "x.png": ["an owl", "a bird"]}, EXPECTED_CAPTIONS),
        ("notes.json", [{"id": 7, "text": "a red van"}, {"id": "x", "text": ["an owl", "a bird"]}], EXPECTED_CAPTIONS),
        ("notes.json", [{"image": "007.jpg", "conversations": CONVERSATION}], {"007.jpg": ["a red van"]}),
        ("labels.csv", "My labels\nid;kind\n007;van\nx;owl", EXPECTED_LABELS),
        ("labels.csv", "007.jpg,van\nx.png,owl", EXPECTED_LABELS),
        ("notes.csv", "filename, van, owl\n007.jpg, 1, 0\nx.png, 0, 1", EXPECTED_LABELS),
        ("notes.txt", "007.jpg 0\nx.png 1", {"007.jpg": ["0"], "x.png": ["1"]}),
    ],
)
def test_table_gives_same_annotations_directly_and_through_directory(root, name, content, expected):
    write_files(root, ["photos/007.jpg", "photos/x.png"], {name: content})
    expected = {f"photos/{key}": value for key, value in expected.items()}
    assert read_annotations(root / name)[""] == expected
    assert read_annotations(root)[""] == {"photos/007.jpg": [], "photos/x.png": []} | expected


def test_headerless_column_is_selectable_by_position(root):
    write_files(root, ["a.jpg", "b.jpg"], {"t.txt": "a.jpg\t4\t0\nb.jpg\t4\t1\n"})
    assert read_annotations(root / "t.txt", label_column="column3")[""] == {"a.jpg": ["0"], "b.jpg": ["1"]}


def test_annotation_file_applies_to_its_split_directory(root):
    coco = {"images": [{"id": 1, "file_name": "1.jpg"}], "annotations": [{"image_id": 1, "caption": "a cat"}]}
    write_files(root, ["train2017/1.jpg", "val2017/1.jpg"], {"annotations/captions_val2017.json": coco})
    assert read_annotations(root) == {"train": {"1.jpg": []}, "val": {"1.jpg": ["a cat"]}}


@pytest.mark.parametrize(
    ("images", "texts"),
    [
        ("a.jpg", {"info.csv": "id,kind\na,owl\n"}),
        ("a.jpg", {"predictions.csv": "image,label\na.jpg,owl\n"}),
        ("a.jpg", {"one.csv": "image,caption\na.jpg,owl\n", "two.csv": "image,caption\na.jpg,owl\n"}),
        ("a.jpg", {"a.tags": "owl"}),
        ("train/1.jpg test/1.jpg", {"labels.csv": "id,kind\n1,owl\n"}),
        ("Ann's/a.jpg", {"annotations/my notes.csv": "id,kind\na,owl\n"}),
    ],
)
def test_unused_annotation_is_reported_with_options_that_read_it(root, capsys, images, texts):
    annotations = read_annotations(write_files(root, images.split(), texts))
    assert not any(value for rows in annotations.values() for value in rows.values())
    options = {"path": root} | parse_suggested_options(capsys.readouterr().err)
    assert list(read_annotations(**options)[""].values()) == [["owl"]]


@pytest.mark.parametrize("cell", ["a", "a.jpg", "images/a.jpg"])
def test_table_in_parent_is_reported_if_it_describes_directory(root, capsys, cell):
    write_files(root, ["images/a.jpg", "others/b.jpg"], {"labels.csv": f"image,label\n{cell},cat"})
    read_annotations(root / "others")
    assert not capsys.readouterr().err
    assert read_annotations(root / "images")[""] == {"a.jpg": []}
    assert f"--data {root / 'labels.csv'}" in capsys.readouterr().err
    assert list(read_annotations(root / "labels.csv")[""].values()) == [["cat"]]


def test_label_column_may_be_missing_from_test_split(root, capsys):
    texts = {"train.csv": "code,grade\n1,0\n2,4\n", "test.csv": "code\n1\n"}
    read_annotations(write_files(root, ["train_images/1.jpg", "train_images/2.jpg", "test_images/1.jpg"], texts))
    actual = read_annotations(root, **parse_suggested_options(capsys.readouterr().err))
    assert actual == {"train": {"1.jpg": ["0"], "2.jpg": ["4"]}, "test": {"1.jpg": []}}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.csv", "id,class\n1,cat\n2,dog\n"),
        ("notes.txt", "1 of these is blurred\nthe rest are sharp\n"),
        ("annotations.csv", "image,label\na/1.jpg,cat\na/1.jpg,dog\n"),
    ],
)
def test_file_resembling_labels_is_reported_and_not_read(root, capsys, name, text):
    images = [f"{'ab'[index % 2 == 0]}/{index}.jpg" for index in range(12)]
    assert read_annotations(write_files(root, images, {name: text}))[""] == {image: [image[0]] for image in images}
    assert name in capsys.readouterr().err


def test_numeric_split_file_is_rejected(root):
    with pytest.raises(UserError, match="seems to divide") as error_info:
        read_annotations(write_files(root, ["a.jpg", "b.jpg"], {"train_test_split.txt": "1 1\n2 0\n"}))
    assert count_images(root, **parse_suggested_options(str(error_info.value))) == {"": 2}


def test_missing_images_error_suggests_working_option(root):
    write_files(root, ["here/a.jpg", "other/b.jpg"], {"t.csv": "id,label\na,owl\n"})
    with pytest.raises(UserError, match="were not found") as error_info:
        read_annotations(root / "t.csv", images="other", image_column="id")
    options = parse_suggested_options(str(error_info.value))
    assert read_annotations(root / "t.csv", image_column="id", **options)[""] == {"a.jpg": ["owl"]}


def test_sidecar_files_give_captions(root, capsys):
    texts = {"a.caption": "one", "b.jpg.txt": "two", "c.json": {"caption": "three"}, "d.json": {"title": "d.jpg"}}
    write_files(
        root,
        ["a.jpg", "b.jpg", "c.jpg", "d.jpg", "e.jpg"],
        texts | {"e.txt": "0 0.5 0.5 0.1 0.2", "lost.txt": "no image"},
    )
    assert list(read_annotations(root)[""].values()) == [["one"], ["two"], ["three"], [], []]
    messages = capsys.readouterr().err
    assert "2 of 5 images have no caption" in messages
    assert "lost.txt is not read" in messages
    (source,) = open_sources(root).values()
    assert [record.key for record in source.iterate_records() if record.lacks_caption] == ["d.jpg", "e.jpg"]


def test_bank_keeps_and_lists_uncaptioned_images(root, build, tmp_path):
    write_files(root, contents={"t.csv": "image,caption\n0.png,one\n1.png,two\n2.png,\n3.png,\n4.png\n"})
    for index in range(5):
        Image.frombytes("RGB", (32, 32), random.Random(index).randbytes(3072)).save(root / f"{index}.png")
    bank = build(tmp_path / "home", data=root / "t.csv")
    skipped_rows = bank_sql("SELECT key FROM skipped WHERE reason LIKE 'no caption%' ORDER BY key", bank=bank.root)
    assert [row["key"] for row in skipped_rows] == [f"set/t.csv/{index}.png" for index in (2, 3, 4)]
    assert len(bank_sql("FROM samples", bank=bank.root)) == 5


def test_shard_members_are_selected_by_extension(root):
    members = {"k.input.jpg": "x", "k.outputs.txt": "one", "k.ocr": "two", "m.jpg": "y", "m.mask.png": "z"}
    shard = write_tar(root / "s.tar", members)
    assert read_annotations(shard)[""] == {"s.tar/k.input.jpg": ["one"], "s.tar/m.jpg": []}
    assert read_annotations(shard, image_column="input.jpg", caption_column="ocr")[""] == {"s.tar/k.input.jpg": ["two"]}
    with pytest.raises(UserError, match="Correct --caption-column"):
        read_annotations(shard, caption_column="typo")


def test_nested_shards_are_found_by_directory_or_pattern(root):
    for name in ("a/train/0.tar", "a/test/0.tar", "b/train/0.tar"):
        write_tar(root / name, {"0.jpg": name})
    for spec in (root, root / "**/*.tar", root / "{a,b}/*/0.tar"):
        assert count_images(spec) == {"train": 2, "test": 1}
    assert read_annotations(root / "*/train/*.tar")[""].keys() == {"a/train/0.tar/0.jpg", "b/train/0.tar/0.jpg"}


def test_hugging_face_save_to_disk_layout_is_read(root):
    features = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["cat", "dog"]}}}})}
    table = pa.table({"image": [{"bytes": b"x", "path": None}], "label": [1]}, metadata=features)
    write_files(root, ["dataset_dict.json", "train/state.json", "test/state.json"])
    for name in ("train/data-00000-of-00001.arrow", "train/cache-1f.arrow", "test/data-00000-of-00001.arrow"):
        with pa.ipc.new_stream(root / name, table.schema) as stream:
            stream.write_table(table)
    rows = {"data-00000-of-00001.arrow/0": ["dog"]}
    assert read_annotations(root) == {"train": rows, "test": rows}


@pytest.mark.parametrize("has_status", [True, False])
def test_dead_links_are_counted_and_excluded(root, capsys, has_status):
    status = {"status": ["failed_to_download", "success", "failed_to_resize"]} if has_status else {}
    root.mkdir()
    pq.write_table(pa.table({"jpg": [None, b"x", None], "caption": list("abc")} | status), root / "0.parquet")
    assert read_annotations(root)[""] == {"0.parquet/1": ["b"]}
    assert "2 rows are dead links" in capsys.readouterr().err


def test_imagenet_lists_match_open_clip_and_timm():
    import open_clip
    from timm.data import ImageNetInfo

    assert class_names.get_default_templates() == tuple(
        template("{c}") for template in open_clip.OPENAI_IMAGENET_TEMPLATES
    )
    wordnet_names = class_names.load_wordnet_names()
    assert [wordnet_names[synset] for synset in ImageNetInfo().label_names()] == [*open_clip.IMAGENET_CLASSNAMES]


def test_preview_does_not_import_torch(root):
    write_files(root, ["train/n01440764/b.jpg", "train/n02084071/c.jpg", "test/n01440764/d.jpg", "notes.pdf"])
    Image.new("RGB", (900, 700)).save(root / "train/n01440764/a.jpg")
    program = (
        "import sys; from loopclip.cli import app\n"
        "app(['bank', 'build', '--dry-run', '--data', sys.argv[1]], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    repository_root = Path(tables.__file__).parents[2]
    result = subprocess.run(
        [sys.executable, "-c", program, root], cwd=repository_root, capture_output=True, text=True, check=True
    )
    assert re.search(r"set/train +train +3 .*set/test +set-test +1 .*\[tench, dog\].*notes.pdf", result.stdout, re.S)


def test_preview_estimates_size_of_large_sources(root, monkeypatch):
    monkeypatch.setattr(image_folder_reader, "PREVIEW_IMAGE_COUNT", 200)
    monkeypatch.setattr(tables, "PREVIEW_TABLE_BYTES", 5000)
    names = [f"photos/{index}.jpg" for index in range(600)]
    write_files(root, names, {"t.csv": "image,caption\n" + "".join(f"{name},x\n" for name in names)})
    for index in range(6):
        write_tar(root / f"shards/{index}.tar", {f"{key}.jpg": "x" for key in range(100)})
    for source in preview_bank(data=[root / "photos", root / "t.csv", root / "shards"])["sources"]:
        assert source["estimated"]
        assert source["images"] == pytest.approx(600, rel=0.2)


@pytest.mark.parametrize("setting", [{"views": 0}, {"views": 257}, {"layers": "last"}, {"tokens": "grid"}], ids=str)
def test_preview_rejects_invalid_build_option(root, setting):
    write_files(root, ["a.jpg", "b.jpg"])
    with pytest.raises(UserError, match=f"--{min(setting)}"):
        preview_bank(data=root, **setting)
