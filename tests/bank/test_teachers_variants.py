"""transformers models in the layouts that users save, checked against the library's processor. All are untrained."""

import errno
import json
import sys

import numpy as np
import open_clip
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

import loopclip
from loopclip import UserError
from loopclip.bank.teachers.loading import identify_teacher, load_bank_teacher, load_teacher, load_teacher_tokenizer

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION_CONFIG = SIZES | {"image_size": 32, "patch_size": 8}
CAPTIONS = ["A Dog", "a dog", "two RED rings &amp; “cafÃ©”,  side by side", "a <end_of_text> cat<|endoftext|> dog"]


@pytest.fixture(scope="module")
def caption_table(tmp_path_factory):
    directory = tmp_path_factory.mktemp("captions")
    generator = np.random.default_rng(0)
    rows = ["image,caption"]
    for index, caption in enumerate(CAPTIONS):
        Image.fromarray(generator.integers(0, 256, (32, 32, 3), np.uint8)).save(directory / f"{index}.png")
        rows.append(f'{index}.png,"{caption}"')
    (directory / "captions.csv").write_text("\n".join(rows), encoding="utf-8")
    return directory / "captions.csv"


@pytest.fixture
def build_bank(caption_table, tmp_path):
    def build_bank(teacher):
        return loopclip.build_bank(
            teacher=str(teacher), data=caption_table, device="cpu", precision="fp32", home=tmp_path
        )

    return build_bank


def create_clip(eos_token_id=513):
    torch.manual_seed(0)
    text_config = SIZES | {"vocab_size": 514, "bos_token_id": 512, "eos_token_id": eos_token_id, "pad_token_id": 513}
    config = transformers.CLIPConfig(text_config=text_config, vision_config=VISION_CONFIG, projection_dim=24)
    return transformers.CLIPModel(config).eval()


def create_clip_processor():
    characters = sorted(ByteLevel.alphabet())
    tokens = [*characters, *(character + "</w>" for character in characters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])
    image_processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    return transformers.CLIPProcessor(image_processor=image_processor, tokenizer=tokenizer)


def save_clip(directory, **settings):
    model = create_clip(**settings)
    model.save_pretrained(directory)
    create_clip_processor().save_pretrained(directory)
    return model


def save_lora(base_directory, adapter_directory):
    """Save a random LoRA adapter for the model in `base_directory`, and return the adapted model, unmerged."""
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj", "v_proj"], modules_to_save=["text_projection"], init_lora_weights=False
    )
    model = peft.get_peft_model(transformers.CLIPModel.from_pretrained(base_directory), config)
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(adapter_directory)
    return model.eval()


def read_images(caption_table):
    return [Image.open(caption_table.with_name(f"{index}.png")) for index in range(len(CAPTIONS))]


def assert_same_direction(actual, expected):
    np.testing.assert_allclose(actual, torch.nn.functional.normalize(expected.detach()), atol=2e-3)


def assert_bank_matches_clip(bank, model, caption_table):
    inputs = create_clip_processor()(
        text=CAPTIONS, images=read_images(caption_table), padding=True, return_tensors="pt"
    )
    output = model(**inputs)
    rows = np.arange(len(CAPTIONS))
    assert_same_direction(bank.read_features("pooled", rows), output.image_embeds)
    assert_same_direction(bank.read_caption_features(rows), output.text_embeds)


@pytest.mark.parametrize("adapter_name", ["adapter", "base"])
def test_lora_adapter_is_merged(adapter_name, build_bank, caption_table, tmp_path):
    save_clip(tmp_path / "base")
    model = save_lora(tmp_path / "base", tmp_path / adapter_name)
    bank = build_bank(tmp_path / adapter_name)
    assert_bank_matches_clip(bank, model, caption_table)
    assert bank.teacher.towers.vision
    stored_model = load_bank_teacher(bank).model
    torch.testing.assert_close(stored_model.state_dict(), model.merge_and_unload().state_dict())


def test_adapter_errors_name_their_fix(tmp_path, monkeypatch):
    save_clip(tmp_path / "base")
    save_lora(tmp_path / "base", tmp_path / "adapter")
    spec = str(tmp_path / "adapter")
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r'pip install ".\[peft\]"'):
        patch.setitem(sys.modules, "peft", None)
        load_teacher(spec)
    weights_path = tmp_path / "adapter/adapter_model.safetensors"
    weights = load_file(weights_path)
    save_file({name.replace("vision_model.", ""): weight for name, weight in weights.items()}, weights_path)
    with pytest.raises(UserError, match="does not fit a CLIPModel"):
        load_teacher(spec)
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(UserError, match="Set base_model_name_or_path"):
        load_teacher(spec)


def write_module_list(directory, *later_types):
    modules = [{"path": "0_CLIPModel", "type": "sentence_transformers.models.CLIPModel"}]
    modules += [{"path": name, "type": f"sentence_transformers.models.{name}"} for name in later_types]
    (directory / "modules.json").write_text(json.dumps(modules))


def test_sentence_transformers_directory_is_read(build_bank, caption_table, tmp_path):
    model = save_clip(tmp_path / "model/0_CLIPModel")
    write_module_list(tmp_path / "model", "Normalize")
    assert_bank_matches_clip(build_bank(tmp_path / "model"), model, caption_table)
    write_module_list(tmp_path / "model", "Dense")
    with pytest.raises(UserError, match=r"applies sentence_transformers\.models\.Dense"):
        build_bank(tmp_path / "model")


def test_checksums_cover_weights_outside_the_named_directory(tmp_path):
    base_directory = tmp_path / "model/0_CLIPModel"
    model = save_clip(base_directory)
    write_module_list(tmp_path / "model")
    save_lora(base_directory, tmp_path / "adapter")
    specs = [str(tmp_path / "model"), str(tmp_path / "adapter")]
    identities = [identify_teacher(spec) for spec in specs]
    model.logit_scale.data += 1
    model.save_pretrained(base_directory)
    assert all(identify_teacher(spec) not in identities for spec in specs)


def test_vision_model_keeps_its_projection(build_bank, caption_table, tmp_path):
    torch.manual_seed(0)
    model = transformers.CLIPVisionModelWithProjection(
        transformers.CLIPVisionConfig(**VISION_CONFIG, projection_dim=24)
    )
    image_processor = create_clip_processor().image_processor
    model.save_pretrained(tmp_path / "model")
    image_processor.save_pretrained(tmp_path / "model")
    inputs = image_processor(read_images(caption_table), return_tensors="pt")
    bank = build_bank(tmp_path / "model")
    assert_same_direction(bank.read_features("pooled", np.arange(len(CAPTIONS))), model(**inputs).image_embeds)
    assert bank.teacher.towers.vision
    torch.testing.assert_close(load_bank_teacher(bank).encode_image(inputs.pixel_values), model(**inputs).image_embeds)


def test_load_teacher_rejects_constant_text_embeddings(tmp_path):
    save_clip(tmp_path, eos_token_id=7)
    with pytest.raises(UserError, match=r"the same embedding.*eos_token_id"):
        load_teacher(str(tmp_path))
    transformers.CLIPTokenizer().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="vocabulary is missing or incomplete"):
        load_teacher(str(tmp_path))
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(UserError, match="has no tokenizer files"):
        load_teacher(str(tmp_path))


def save_siglip_2(directory):
    """As published: SigLIP's class, and a GemmaTokenizer that ignores its do_lower_case."""
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *map(chr, range(33, 127))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.GemmaTokenizer(vocab=vocabulary, merges=[], do_lower_case=True, padding_side="right")
    assert tokenizer("A Dog").input_ids != tokenizer("a dog").input_ids
    torch.manual_seed(0)
    config = transformers.SiglipConfig(text_config=SIZES | {"vocab_size": len(tokens)}, vision_config=VISION_CONFIG)
    model = transformers.SiglipModel(config).eval()
    for component in (model, tokenizer, transformers.SiglipImageProcessor(size={"height": 32, "width": 32})):
        component.save_pretrained(directory)
    return model, tokenizer


def test_siglip_2_gets_lower_case_text_in_the_bank_and_in_students(build_bank, tmp_path):
    model, tokenizer = save_siglip_2(tmp_path / "model")
    tokens = tokenizer([text.lower() for text in CAPTIONS], padding="max_length", max_length=64, return_tensors="pt")
    bank = build_bank(tmp_path / "model")
    expected = model.get_text_features(tokens.input_ids).pooler_output
    assert_same_direction(bank.read_caption_features(np.arange(len(CAPTIONS))), expected)
    assert torch.equal(load_bank_teacher(bank).tokenizer(CAPTIONS), tokens.input_ids)
    assert torch.equal(load_teacher_tokenizer(bank.root, bank.teacher)(CAPTIONS), tokens.input_ids)


def test_parity_check_tokenizes_independently_of_extraction(build_bank, tmp_path, monkeypatch):
    save_clip(tmp_path / "model")
    tokenize = open_clip.tokenizer.HFTokenizer.__call__
    monkeypatch.setattr(
        open_clip.tokenizer.HFTokenizer, "__call__", lambda self, texts: tokenize(self, [text[::-1] for text in texts])
    )
    with pytest.raises(UserError, match="cosine"):
        build_bank(tmp_path / "model")


def test_caption_containing_end_token_matches_open_clip(build_bank, teacher):
    expected = open_clip.create_model(teacher).eval().encode_text(open_clip.get_tokenizer(teacher)(CAPTIONS[2:]))
    assert_same_direction(build_bank(teacher).read_caption_features(np.arange(2, len(CAPTIONS))), expected)


@pytest.mark.parametrize("size_limit", [5_000, 100_000])
def test_write_failure_while_copying_a_teacher_is_an_os_error(size_limit, tmp_path):
    """A limit on file size stands in for a full disk. The first stops the tokenizer, and the second the weights."""
    save_clip(tmp_path / "model")
    teacher = load_teacher(str(tmp_path / "model"))
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="copy") as raised:
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
            teacher.save(tmp_path / "copy", "model")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG


@pytest.mark.parametrize("export_format", ["safetensors", "open_clip", "transformers"])
def test_export_of_transformers_teacher_tokenizes_as_its_processor(export_format, build, tmp_path):
    save_clip(tmp_path / "model")
    bank = build(tmp_path, teacher=str(tmp_path / "model"), limit=20)
    run = loopclip.distill(bank=bank, student="1b2i", steps=0, batch_size=8, device="cpu", home=tmp_path)
    directory = loopclip.export(run, out=tmp_path / "export", format=export_format, home=tmp_path)
    tokenizer = Tokenizer.from_file(str(next(directory.rglob("tokenizer.json"))))
    expected = create_clip_processor()(text=CAPTIONS, padding="max_length", max_length=77).input_ids
    assert [encoding.ids for encoding in tokenizer.encode_batch(CAPTIONS)] == expected
