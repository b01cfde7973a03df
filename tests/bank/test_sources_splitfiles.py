"""The split files of CoOp and FGVC-Aircraft."""

from tests.bank.source_files import open_sources, write_files


def test_coop_split_file_gives_classes_and_template(tmp_path):
    splits = {"train": [["a.jpg", 1, "bengal"], ["b.jpg", 0, "shiba_inu"]], "test": [["c.jpg", 1, "bengal"]]}
    write_files(tmp_path, ["images/a.jpg", "images/b.jpg", "images/c.jpg"], {"split_zhou_OxfordPets.json": splits})
    source = open_sources(tmp_path)["test"]
    assert (source.classes, source.templates) == (("shiba inu", "bengal"), ("a photo of a {c}, a type of pet.",))
    assert [(record.image, record.label) for record in source.iterate_records()] == [(tmp_path / "images/c.jpg", 1)]


def test_aircraft_classes_keep_order_of_variants_file(tmp_path):
    contents = {
        "variants.txt": "DC-8\n707-320\nCessna 172\n",
        "images_variant_test.txt": "0034309 Cessna 172\n1025794 707-320\n",
    }
    write_files(tmp_path / "data", ["images/0034309.jpg", "images/1025794.jpg"], contents)
    source = open_sources(tmp_path)["test"]
    assert [source.classes[record.label] for record in source.iterate_records()] == ["Cessna 172", "707-320"]
    assert source.classes[0] == "DC-8"
    assert "aircraft" in source.templates[0]
