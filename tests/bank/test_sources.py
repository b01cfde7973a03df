"""The basic case of each source format, class names, downloads by name, and invalid source specs."""

import json
import shutil
from pathlib import Path
from urllib.error import HTTPError

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loopclip.runtime.errors import UserError
from tests.bank.source_files import open_sources, write_files, write_tar


def write_parquet(path, labels):
    images = [{"bytes": b"image %d" % row_index, "path": None} for row_index in range(len(labels))]
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["sea_lion", "dog"]}}}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"img": images, "label": labels}, metadata=metadata), path, row_group_size=2)


def get_field_by_key(source, field_name):
    values = {record.key: getattr(record, field_name) for record in source.iterate_records()}
    assert len(values) == source.image_count
    return values


def test_split_directories_share_class_list(tmp_path):
    root = write_files(tmp_path / "pets", ["Train/cat/1.JPG", "Train/sea_lion/x/2.png", "VALID/sea_lion/3.webp"])
    write_files(root, ["Train/cat/._1.JPG", "Train/.cache/4.jpg", "Train/__MACOSX/5.jpg", "Train/cat/Thumbs.db"])
    sources = open_sources(root)
    assert {split: source.name for split, source in sources.items()} == {"train": "pets/Train", "val": "pets/VALID"}
    assert sources["train"].classes == sources["val"].classes == ("cat", "sea lion")
    assert get_field_by_key(sources["train"], "label") == {"cat/1.JPG": 0, "sea_lion/x/2.png": 1}
    assert get_field_by_key(sources["val"], "label") == {"sea_lion/3.webp": 1}
    assert (len(sources["val"].templates), sources["val"].templates[0]) == (80, "a bad photo of a {c}.")
    single_split = open_sources(root / "Train")[""]
    assert (single_split.name, single_split.fingerprint) == ("pets/Train", sources["train"].fingerprint)


def test_class_named_train_is_not_a_split(tmp_path):
    write_files(tmp_path, ["all/bus/1.jpg", "all/train/2.jpg"])
    assert open_sources(tmp_path / "all")[""].classes == ("bus", "train")
    assert get_field_by_key(open_sources(tmp_path)[""], "label") == {"all/bus/1.jpg": 0, "all/train/2.jpg": 1}


def test_flat_directory_reads_captions_and_ignores_symlink_cycle(tmp_path):
    write_files(tmp_path, ["a.b.jpg", "more/c.png"], {"a.b.txt": "one\n\ntwo\n"})
    (tmp_path / "more/loop").symlink_to(tmp_path)
    source = open_sources(tmp_path)[""]
    assert get_field_by_key(source, "captions") == {"a.b.jpg": ("one", "two"), "more/c.png": ()}
    assert source.classes == source.templates == ()


def test_wordnet_ids_resolve_to_class_names(tmp_path):
    write_files(tmp_path, ["n03888257/a.jpg", "n01440764/b.jpg", "n02084071/c.jpg"])
    assert open_sources(tmp_path)[""].classes == ("tench", "dog", "parachute")


def test_integer_directories_get_class_names_only_in_imagenet_v2(tmp_path):
    paths = ["10/a.jpeg", "2/b.jpeg"]
    imagenet_v2 = open_sources(write_files(tmp_path / "imagenetv2-matched-frequency-format-val", paths))[""]
    assert get_field_by_key(imagenet_v2, "label") == {"10/a.jpeg": 10, "2/b.jpeg": 2}
    assert (len(imagenet_v2.classes), imagenet_v2.classes[2]) == (1000, "great white shark")
    digits = open_sources(write_files(tmp_path / "digits", paths))[""]
    assert (digits.classes, digits.templates) == (("2", "10"), ())


def test_class_names_and_prompts_options_override_defaults(tmp_path):
    root = write_files(tmp_path / "set", ["cat/a.jpg", "dog/b.jpg"])
    contents = {
        "renamed": "kitten\npuppy\n",
        "reordered": "Dog\nfox\nCat\n",
        "short": "x\n",
        "prompts": "a {}.\nmy {c}\n",
    }
    write_files(tmp_path, contents=contents)
    renamed = open_sources(root, class_names=tmp_path / "renamed", prompts=tmp_path / "prompts")[""]
    assert (renamed.classes, renamed.templates) == (("kitten", "puppy"), ("a {c}.", "my {c}"))
    reordered = open_sources(root, class_names=tmp_path / "reordered")[""]
    assert get_field_by_key(reordered, "label") == {"cat/a.jpg": 2, "dog/b.jpg": 0}
    with pytest.raises(UserError, match="do not fit the 1 class names"):
        open_sources(root, class_names=tmp_path / "short")
    with pytest.raises(UserError, match="Each line needs"):
        open_sources(root, prompts=tmp_path / "short")


def test_fingerprint_depends_on_content_and_not_location(tmp_path):
    root = write_files(tmp_path / "set", ["a.jpg", "a.txt"])
    fingerprints = [open_sources(root)[""].fingerprint]
    copied_root = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)
    assert open_sources(copied_root)[""].fingerprint == fingerprints[0]
    for name, text in {"a.jpg": "A.JPG", "a.txt": "new", "b.jpg": ""}.items():
        fingerprints.append(open_sources(write_files(root, contents={name: text}))[""].fingerprint)
    assert len(set(fingerprints)) == 4


def test_tables_named_for_splits_define_splits(tmp_path):
    tables = {"train.csv": "image,caption\nimages/a.jpg,x\n", "test.csv": "image,caption\nb.jpg,y\n"}
    sources = open_sources(write_files(tmp_path / "flickr", ["images/a.jpg", "images/b.jpg"], tables))
    assert [source.name for source in sources.values()] == ["flickr/train.csv", "flickr/test.csv"]
    assert get_field_by_key(sources["test"], "image") == {"b.jpg": tmp_path / "flickr/images/b.jpg"}


def test_hub_metadata_table_is_divided_by_split_directories(tmp_path):
    tables = {"metadata.csv": "file_name,text\ntrain/a.jpg,x\ntest/b.jpg,y\n"}
    sources = open_sources(write_files(tmp_path / "hub", ["train/a.jpg", "test/b.jpg"], tables))
    actual = [get_field_by_key(source, "captions") for source in sources.values()]
    assert actual == [{"train/a.jpg": ("x",)}, {"test/b.jpg": ("y",)}]


def test_parquet_reads_embedded_images_and_class_names(tmp_path):
    write_parquet(tmp_path / "set/data/train-00000-of-00002.parquet", [1, 0, 1])
    write_parquet(tmp_path / "set/data/train-00001-of-00002.parquet", [1])
    write_parquet(tmp_path / "set/data/test-00000-of-00001.parquet", [-1])
    train, test = open_sources(tmp_path / "set").values()
    assert (train.name, train.classes, test.classes) == ("set/train", ("sea lion", "dog"), ())
    assert list(get_field_by_key(train, "label").values()) == [1, 0, 1, 1]
    assert get_field_by_key(train, "image")["train-00000-of-00002.parquet/2"] == b"image 2"


def test_parquet_reads_binary_or_path_column(tmp_path):
    pq.write_table(pa.table({"path": ["x", "y"], "blob": [b"1", None]}), tmp_path / "bytes.parquet")
    assert list(get_field_by_key(open_sources(tmp_path / "bytes.parquet")[""], "image").values()) == [b"1"]
    pq.write_table(pa.table({"image": ["a.jpg"], "captions": [["x", "y"]]}), tmp_path / "paths.parquet")
    source = open_sources(tmp_path / "paths.parquet", images=write_files(tmp_path / "elsewhere", ["a.jpg"]))[""]
    assert get_field_by_key(source, "captions") == {"a.jpg": ("x", "y")}


def test_webdataset_pairs_members_and_rejects_missing_or_truncated_shards(tmp_path):
    members = {"._0.jpg": "hidden", "0.jpg": "A", "1.x.png": "B", "0.txt": "two\nlines", "1.x.txt": "b"}
    write_tar(tmp_path / "00.tar", members | {"0.json": '{"caption": "old", "width": 3}'})
    write_tar(tmp_path / "01.tar", [("./0.jpg", "C"), ("./0.txt", "c"), ("./0.jpg", "D"), ("./0.txt", "d")])
    source = open_sources(tmp_path / "{00..01}.tar")[""]
    assert [(record.key, record.image, record.captions, record.columns) for record in source.iterate_records()] == [
        ("00.tar/0.jpg", b"A", ("two\nlines",), {"width": 3}),
        ("00.tar/1.x.png", b"B", ("b",), {"width": None}),
        ("01.tar/0.jpg", b"C", ("c",), {"width": None}),
        ("01.tar/2/0.jpg", b"D", ("d",), {"width": None}),
    ]
    assert open_sources(write_files(tmp_path, ["00.parquet", "00_stats.json"]))[""].fingerprint == source.fingerprint
    with pytest.raises(UserError, match=r"no file or directory .*02\.tar"):
        open_sources(tmp_path / "{00..02}.tar")
    (tmp_path / "01.tar").write_bytes((tmp_path / "01.tar").read_bytes()[:2048])
    with pytest.raises(UserError, match="is truncated"):
        open_sources(tmp_path)


def test_clip_benchmark_layout_gives_classes_and_templates(tmp_path):
    write_tar(tmp_path / "test/0.tar", {"s0.webp": "A", "s0.cls": "2", "s0.txt": "one\ntwo"})
    contents = {"classnames.txt": "a\nb\nc\n", "zeroshot_classification_templates.txt": "my {c}\n"}
    source = open_sources(write_files(tmp_path, contents=contents | {"test/nshards.txt": "1"}))["test"]
    assert (source.classes, source.templates) == (("a", "b", "c"), ("my {c}",))
    assert [(record.label, record.captions) for record in source.iterate_records()] == [(2, ("one", "two"))]
    with pytest.raises(UserError, match="has 1 shards"):
        open_sources(write_files(tmp_path, contents={"test/nshards.txt": "2"}))


def test_coco_and_karpathy_json_give_captions(tmp_path):
    coco = {
        "images": [{"id": 9, "file_name": "a.jpg"}, {"id": 4, "file_name": "b.jpg"}],
        "annotations": [{"image_id": 9, "caption": "one "}, {"image_id": 9, "caption": "two"}],
    }
    karpathy_images = [
        {"filepath": "val2017", "filename": name, "split": split, "sentences": [{"raw": split, "tokens": []}]}
        for name, split in {"a.jpg": "restval", "b.jpg": "test"}.items()
    ]
    documents = {"annotations/captions_val2017.json": coco, "k.json": {"images": karpathy_images}, "other.json": [1]}
    write_files(tmp_path, ["val2017/a.jpg", "val2017/b.jpg"], documents)
    source = open_sources(tmp_path / "annotations/captions_val2017.json")[""]
    assert get_field_by_key(source, "captions") == {"a.jpg": ("one", "two"), "b.jpg": ()}
    assert get_field_by_key(source, "image")["a.jpg"] == tmp_path / "val2017/a.jpg"
    karpathy_sources = open_sources(tmp_path / "k.json")
    assert {split: get_field_by_key(source, "captions") for split, source in karpathy_sources.items()} == {
        "train": {"val2017/a.jpg": ("restval",)},
        "test": {"val2017/b.jpg": ("test",)},
    }
    with pytest.raises(UserError, match="neither COCO"):
        open_sources(tmp_path / "other.json")


def test_named_dataset_downloads_once_and_local_path_takes_precedence(tmp_path, monkeypatch):
    def fake_imagenette(root, size, download):
        write_files(Path(root) / "imagenette2-320", ["train/n01440764/a.jpg", "val/n01440764/b.jpg"])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for downloader in (fake_imagenette, None):
        monkeypatch.setattr("torchvision.datasets.Imagenette", downloader)
        assert [source.name for source in open_sources("imagenette").values()] == ["imagenette/train", "imagenette/val"]
    write_parquet(tmp_path / "snapshot/plain_text/train-00000-of-00001.parquet", [0])
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path / "snapshot")
    cifar = open_sources("cifar10")["train"]
    assert (cifar.name, len(cifar.templates), cifar.templates[-1]) == ("cifar10/train", 18, "a photo of the big {c}.")
    write_files(tmp_path / "cifar10", ["local.jpg"])
    assert list(get_field_by_key(open_sources("cifar10")[""], "key")) == ["local.jpg"]


@pytest.mark.parametrize("name", ["imagenette", "cifar100"])
def test_failed_download_reports_status_and_fix(tmp_path, monkeypatch, name):
    def raise_forbidden(*_, **__):
        raise OSError("check your connection") from HTTPError("", 403, "Forbidden", {}, None)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("torchvision.datasets.Imagenette", raise_forbidden)
    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_forbidden)
    with pytest.raises(UserError, match=f"(?s){name} .* refused.*403.*--data with a directory"):
        open_sources(name)
    assert not (tmp_path / "cache/loopclip/imagenette").exists()


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        ("nowhere://bucket/x", "Cannot reach"),
        ("typo", "no file or directory"),
        (".", "holds no images"),
        ("{0..", "brace"),
    ],
)
def test_invalid_spec_raises_user_error(tmp_path, monkeypatch, spec, expected_message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=expected_message):
        open_sources(spec)
