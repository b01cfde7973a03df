"""Segmentation layouts, Label Studio exports, Unicode forms and large class counts. All data is synthetic."""

import json
import unicodedata

import pytest

from loopclip import UserError
from tests.bank.source_files import get_annotations, open_sources, write_files

NON_ASCII_NAMES = ("café", "의자")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


def read_records(path, **options):
    """Map (split, key) to the class name, if there is one, and the captions. Every image must exist."""
    actual = {}
    for split, source in open_sources(path, **options).items():
        for record in source.iterate_records():
            assert record.image.is_file()
            actual[split, record.key] = get_annotations(source, record)
    return actual


def to_nfd(text):
    return unicodedata.normalize("NFD", text)


@pytest.mark.parametrize("prefix", ["", "VOCdevkit/VOC2012/"])
@pytest.mark.parametrize("task", ["Main", "Segmentation"])
def test_voc_assigns_images_to_listed_splits(root, capsys, prefix, task):
    patterns = ("JPEGImages/{}.jpg", "SegmentationClass/{}.png", "SegmentationObject/{}.png", "Annotations/{}.xml")
    lists = {"train": "a\n", "val": "b\r\n\r\n", "trainval": "a\nb\n"}
    write_files(
        root,
        [prefix + pattern.format(stem) for pattern in patterns for stem in "abc"],
        {f"{prefix}ImageSets/{task}/{name}.txt": text for name, text in lists.items()},
    )
    splits = {"a": "train", "b": "val", "c": "train"}
    assert read_records(root) == {(split, f"{prefix}JPEGImages/{stem}.jpg"): [] for stem, split in splits.items()}
    assert "SegmentationObject/ are taken for segmentation masks" in capsys.readouterr().err
    assert read_records(root, split_column="none") == {("", f"{prefix}JPEGImages/{stem}.jpg"): [] for stem in "abc"}


@pytest.mark.parametrize(("val_name", "test_name"), [("val.TXT", "test.txt"), ("Val.txt", "TEST.TXT")])
def test_voc_list_names_match_in_any_letter_case(root, capsys, val_name, test_name):
    lists = {"train.TXT": "a\n", val_name: "b\n", test_name: "c\n"}
    write_files(
        root,
        [f"JPEGImages/{stem}.jpg" for stem in "abc"],
        {f"ImageSets/Main/{name}": text for name, text in lists.items()},
    )
    splits = {"a": "train", "b": "val", "c": "test"}
    assert read_records(root) == {(split, f"JPEGImages/{stem}.jpg"): [] for stem, split in splits.items()}
    assert "not read" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("image_splits", "mask_paths"),
    [
        ({"images/1.jpg": ""}, ["masks/1.png"]),
        ({"images/1.jpg": ""}, ["annotations/trimaps/1.png"]),
        ({"train/1.jpg": ""}, ["train_masks/1_mask.gif"]),
        ({"images/training/1.jpg": "train", "images/validation/2.jpg": "val"}, ["annotations/training/1.png"]),
        ({"images/1.jpg": "", "images/2.jpg": ""}, ["masks/1.png", "masks/2.png", "depth/1.png", "depth/2.png"]),
        ({"image/rgb_07.jpg": ""}, ["mask/07_mask.png", "depth/d07.png", "normals/07.png"]),
        ({"images/train/a.jpg": "train", "images/val/b.jpg": "val"}, ["labels/train/a.png", "depth/train/a.png"]),
    ],
)
def test_mask_directories_are_not_read(root, image_splits, mask_paths):
    write_files(root, [*image_splits, *mask_paths])
    assert read_records(root) == {(split, key): [] for key, split in image_splits.items()}


def test_auxiliary_directory_beside_masks_is_reported(root, capsys):
    read_records(write_files(root, ["images/1.jpg", "masks/1.png", "depth/1.png"]))
    assert "the images in depth/, masks/ are taken for segmentation masks" in capsys.readouterr().err


def test_mask_class_is_kept_if_file_names_do_not_match_images(root):
    expected = {("", "image/1.jpg"): ["image"], ("", "mask/2.jpg"): ["mask"], ("", "statue/3.jpg"): ["statue"]}
    assert read_records(write_files(root, [key for _, key in expected])) == expected


@pytest.mark.parametrize(
    "class_names",
    [
        ("mask", "no_mask"),
        ("face", "face_mask"),
        ("button", "image", "label"),
        ("image", "mask", "cat", "dog", "owl", "hat", "van"),
    ],
)
def test_classes_named_like_masks_are_kept(root, class_names):
    write_files(root, [f"{name}/1.png" for name in class_names])
    assert read_records(root) == {("", f"{name}/1.png"): [name.replace("_", " ")] for name in class_names}


@pytest.mark.parametrize("ascii_count", [0, 60])
@pytest.mark.parametrize("is_table_decomposed", [False, True])
@pytest.mark.parametrize("source", ["", "image_captions.csv"])
def test_table_finds_files_in_other_unicode_form(root, ascii_count, is_table_decomposed, source):
    paths = [f"{index}.jpg" for index in range(ascii_count)] + [f"{name}/{name}.jpg" for name in NON_ASCII_NAMES]
    cells = list(map(to_nfd, paths)) if is_table_decomposed else paths
    file_names = paths if is_table_decomposed else list(map(to_nfd, paths))
    table = "image,caption\n" + "".join(f"{cell},row {index}\n" for index, cell in enumerate(cells))
    write_files(root, file_names, {"image_captions.csv": table})
    expected = {("", name): [f"row {index}"] for index, name in enumerate(file_names)}
    assert read_records(root / source, label_column="none") == expected


def test_exact_spelling_takes_precedence_over_other_unicode_form(root):
    file_names = ["café.jpg", to_nfd("café.jpg")]
    write_files(root, file_names, {"t.csv": f"image,caption\n{file_names[0]},first\n{file_names[1]},second\n"})
    if len(list(root.glob("*.jpg"))) == 1:
        pytest.skip("this file system ignores Unicode forms")
    assert read_records(root / "t.csv") == {("", file_names[0]): ["first"], ("", file_names[1]): ["second"]}


def test_sidecar_file_pairs_across_unicode_forms(root):
    write_files(root, [to_nfd("café.jpg")], {"café.txt": "a cup"})
    assert read_records(root) == {("", to_nfd("café.jpg")): ["a cup"]}


def make_annotation(choice, text=None, was_cancelled=False):
    results = [{"type": "choices", "from_name": "kind", "value": {"choices": [choice]}}]
    results.append({"type": "choices", "from_name": "box", "value": {"choices": ["blurred"]}, "original_width": 9})
    if text:
        results.append({"type": "textarea", "from_name": "note", "value": {"text": [text]}})
    return {"result": results, "was_cancelled": was_cancelled}


def test_label_studio_export_gives_labels_and_captions(root):
    tasks = [
        {
            "data": {"image": "/data/upload/3/7c0e-a.jpg"},
            "annotations": [make_annotation("cat", "a cat"), make_annotation("dog", was_cancelled=True)],
        },
        {"data": {"image": "/data/local-files/?d=pets/my%20dog.jpg"}, "annotations": [make_annotation("dog")]},
        {"data": {"image": "/data/upload/3/91ab-b.jpg"}, "annotations": [], "predictions": [make_annotation("dog")]},
    ]
    expected = {"media/upload/3/7c0e-a.jpg": ["cat", "a cat"], "pets/my dog.jpg": ["dog"], "flat/91ab-b.jpg": []}
    write_files(root, expected, {"project.json": tasks})
    for source in (root, root / "project.json"):
        assert read_records(source) == {("", key): value for key, value in expected.items()}
    tasks[1]["annotations"].append(make_annotation("cat"))
    write_files(root, [], {"project.json": tasks})
    with pytest.raises(UserError, match=r"my dog\.jpg' the labels \['cat', 'dog'\]"):
        read_records(root / "project.json")


def test_label_studio_controls_of_one_type_become_columns(root):
    annotation = make_annotation("cat")
    annotation["result"].append({"type": "choices", "from_name": "quality", "value": {"choices": ["sharp"]}})
    tasks = [{"data": {"image": "/data/upload/3/a.jpg"}, "annotations": [annotation]}]
    path = write_files(root, ["a.jpg"], {"project.json": tasks}) / "project.json"
    assert read_records(path) == {("", "a.jpg"): []}
    assert read_records(path, label_column="quality") == {("", "a.jpg"): ["sharp"]}


def write_label_table(root, labels):
    table = "".join(json.dumps({"image": f"{index}.jpg", "label": label}) + "\n" for index, label in enumerate(labels))
    return write_files(root, [f"{index}.jpg" for index in range(len(labels))], {"t.jsonl": table}) / "t.jsonl"


@pytest.mark.parametrize("variant", ["Fish", "fish.", "fish,", "fish !", "fish\u3002", "\ufb01sh", "\uff46ish"])
def test_label_spelling_variant_is_rejected(root, variant):
    with pytest.raises(UserError, match="Spell each class one way"):
        read_records(write_label_table(root, ["fish", variant]))


def test_meaningful_punctuation_distinguishes_labels(root):
    labels = ["A", "A+", "A-", "C", "C#", "C++", ".", "?"]
    assert list(read_records(write_label_table(root, labels)).values()) == [[label] for label in labels]


@pytest.mark.parametrize(("class_count", "expected_template_count"), [(1000, 80), (1001, 1)])
def test_default_templates_depend_on_class_count(root, class_count, expected_template_count):
    table = "image,label\n" + "".join(f"{index}.jpg,product {index}\n" for index in range(class_count))
    write_files(root, ["0.jpg"], {"t.csv": table, "prompts.txt": "a {c}\nthe {c}\n"})
    source = open_sources(root / "t.csv")[""]
    assert (len(source.classes), len(source.templates)) == (class_count, expected_template_count)
    source = open_sources(root / "t.csv", prompts=root / "prompts.txt")[""]
    assert source.templates == ("a {c}", "the {c}")
