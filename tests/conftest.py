"""Shared fixtures: tiny synthetic data, teachers and banks. None of them downloads anything."""

import shutil

import numpy as np
import open_clip
import pytest
import torch
from safetensors.torch import load_file

import loopclip
from loopclip.bank.transforms import preprocess_crops
from loopclip.distill.demo import draw_scenes, save_open_clip, save_scenes
from loopclip.distill.student import Student
from loopclip.distill.train.trainer import Trainer
from loopclip.evals.embedder import Embedder
from loopclip.models.config import CLIP_PREPROCESS
from loopclip.runtime.device import DeviceContext

TINY_CLIP = {
    "embed_dim": 24,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "layers": 4, "width": 32, "head_width": 16},
    "text_cfg": {"context_length": 16, "layers": 2, "width": 16, "heads": 2},
}


def create_clip_model(config, seed):
    """Create an untrained open_clip model, with perturbed biases and norms so that ignoring one changes its output."""
    torch.manual_seed(seed)
    model_class = open_clip.CustomTextCLIP if config.get("custom_text") else open_clip.CLIP
    model = model_class(**{key: value for key, value in config.items() if key != "custom_text"})
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight.add_(0.1 * torch.randn_like(weight))
    return model


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    torch.set_num_threads(1)  # more threads do not speed up tiny tensors, and stall on a loaded machine


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Redirect loopclip's checksum cache away from the user's cache directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def isolated_workspace(tmp_path_factory):
    """Redirect the default workspace away from the user's banks, such as the one that `make demo` writes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOPCLIP_HOME", str(tmp_path_factory.mktemp("workspace")))
        yield


@pytest.fixture(scope="session")
def make_teacher(tmp_path_factory):
    """A function that saves an untrained open_clip model and returns its --teacher value."""

    def save_teacher(name="tiny", seed=0, preprocess=None, **overrides):
        config = TINY_CLIP | overrides
        model = create_clip_model(config, seed)
        teacher_directory = tmp_path_factory.mktemp("teacher") / name
        return f"local-dir:{save_open_clip(teacher_directory, model, config, **(preprocess or {}))}"

    return save_teacher


@pytest.fixture(scope="session")
def teacher(make_teacher):
    """An untrained teacher. Its embeddings are nearly constant, so `agree_cos` is near 1 for any inherited student."""
    return make_teacher()


@pytest.fixture(scope="session")
def varied_teacher(tmp_path_factory):
    """Like `teacher`, but with mean embeddings of zero on scenes, so that its embeddings differ between inputs."""
    model = create_clip_model(TINY_CLIP, seed=0)
    samples = draw_scenes(120, "varied teacher")
    crops = torch.from_numpy(np.stack([np.asarray(scene.image) for scene in samples]))
    tokens = open_clip.tokenize([scene.caption for scene in samples], model.context_length)
    with torch.no_grad():
        image_mean = model.encode_image(preprocess_crops(crops, None, CLIP_PREPROCESS)).mean(0)
        model.visual.ln_post.bias -= image_mean @ model.visual.proj.pinverse()
        model.ln_final.bias -= model.encode_text(tokens).mean(0) @ model.text_projection.pinverse()
    return f"local-dir:{save_open_clip(tmp_path_factory.mktemp('teacher') / 'varied', model, TINY_CLIP)}"


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A data set directory with 120 labeled, captioned scenes in train.csv and 40 in test.csv."""
    data_directory = tmp_path_factory.mktemp("data") / "scenes"
    save_scenes(data_directory, "train", 120)
    save_scenes(data_directory, "test", 40)
    (data_directory.parent / "prompts.txt").write_text("a {c}\na drawing of a {c}\n")
    return data_directory


@pytest.fixture(scope="session")
def build(teacher, scenes):
    """A function that runs `build_bank` on the scenes in fp32. Its keywords override the defaults."""

    def build_test_bank(home, **overrides):
        options = loopclip.SourceOptions(prompts=scenes.parent / "prompts.txt")
        defaults = {"teacher": teacher, "data": scenes, "options": options, "device": "cpu", "precision": "fp32"}
        return loopclip.build_bank(home=home, **defaults | overrides)

    return build_test_bank


@pytest.fixture(scope="session")
def bank(build, tmp_path_factory):
    """A read-only bank that all tests share."""
    return build(tmp_path_factory.mktemp("home"), name="scenes", views=2, tokens="grid:2")


@pytest.fixture(scope="session")
def varied_bank(build, varied_teacher, tmp_path_factory):
    """A read-only bank of `varied_teacher`, for tests that must detect whether a student learns."""
    return build(tmp_path_factory.mktemp("home"), teacher=varied_teacher, name="varied", views=2, tokens="grid:2")


@pytest.fixture(scope="session")
def partly_captioned_bank(build, varied_teacher, scenes, tmp_path_factory):
    """A read-only bank of `varied_teacher` in which every third image has no caption, and captions differ in length."""
    home = tmp_path_factory.mktemp("home")
    lines = ["image,caption"]
    for index, line in enumerate((scenes / "train.csv").read_text().splitlines()[1:]):
        path, _, caption = line.split(",")
        words = caption.split()[: 3 + index % 4] if index % 3 else []
        lines.append(f"{scenes / path},{' '.join(words)}")
    (home / "captions.csv").write_text("\n".join(lines))
    settings = {"data": home / "captions.csv", "options": None, "views": 3, "tokens": "grid:2"}
    return build(home, teacher=varied_teacher, name="partly", **settings)


@pytest.fixture(scope="session")
def fine_grid_bank(build, make_teacher, tmp_path_factory):
    """A read-only bank whose teacher has 8 × 8 patches, so that a student can use fewer."""
    teacher = make_teacher("fine", vision_cfg=TINY_CLIP["vision_cfg"] | {"patch_size": 4})
    return build(tmp_path_factory.mktemp("home"), teacher=teacher, name="fine")


@pytest.fixture
def bank_copy(bank, tmp_path):
    """The directory of a writable copy of `bank` in the workspace `tmp_path`."""
    return shutil.copytree(bank.root, tmp_path / "banks" / bank.name)


@pytest.fixture
def train(bank, tmp_path):
    """A function that runs a short `distill` in the workspace `tmp_path`. Its keywords override the defaults."""

    def train_student(**overrides):
        defaults = {"bank": bank.root, "student": "2b2i", "steps": 4, "batch_size": 16, "home": tmp_path}
        return loopclip.distill(**defaults | {"device": "cpu", "precision": "fp32"} | overrides)

    return train_student


@pytest.fixture(scope="session")
def contents():
    """A function that maps the relative path of every file below a directory to its bytes."""
    return lambda root: {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture(scope="session")
def weights():
    """A function that loads a finished run's state dict."""
    return lambda run: load_file(run.folder / "student.safetensors")


@pytest.fixture
def assert_trains_as_cpu(train, weights, varied_bank, monkeypatch):
    """A function that trains on the CPU and on `device`, and compares their initialization and weight updates.

    Rounding can make initialization choose other signs or another order of neurons. So the two initializations are
    compared by their embeddings, and both runs then train from the CPU's.
    """
    load_initial_weights = Trainer.load_initial_weights

    def embed_test_images(config, state):
        student = Student(config, None)
        student.load_state_dict(state)
        embedder = Embedder(student, config.vision.preprocess, DeviceContext(torch.device("cpu"), "fp32"))
        return embedder.embed_images(varied_bank, varied_bank.get_split_rows("scenes-test"))

    def compare_runs(device, **settings):
        cpu_states = {}  # by each stage's first step

        def record_state(trainer, state, samples):
            cpu_states[trainer.step] = {name: tensor.clone() for name, tensor in state.items()}
            load_initial_weights(trainer, state, samples)

        def substitute_state(trainer, state, samples):
            config = trainer.run_config.shape
            cosines = (embed_test_images(config, state) * embed_test_images(config, cpu_states[trainer.step])).sum(1)
            assert cosines.mean() > 0.99
            load_initial_weights(trainer, cpu_states[trainer.step], samples)

        monkeypatch.setattr(Trainer, "load_initial_weights", record_state)
        cpu_run = train(name="reference", bank=varied_bank, device="cpu", **settings)
        monkeypatch.setattr(Trainer, "load_initial_weights", substitute_state)
        device_run = train(name="accelerated", bank=varied_bank, device=device, **settings)

        assert device_run.scores[-1]["agree_cos"] == pytest.approx(cpu_run.scores[-1]["agree_cos"], abs=0.01)
        initial = cpu_states[max(cpu_states)]
        expected = weights(cpu_run)
        actual = weights(device_run)
        for name in ("visual.kernel", "visual.positions"):  # a matrix, and a tensor that only AdamW trains
            assert (expected[name] - initial[name]).norm() > 1e-4 * initial[name].norm()
        for name in expected:
            if name.endswith("qkv_bias"):  # the keys' bias has no gradient, and Adam amplifies its rounding error
                continue
            tolerance = 0.2 * (expected[name] - initial[name]).norm() + 1e-6 * initial[name].norm()
            assert (actual[name] - expected[name]).norm() <= tolerance, name

    return compare_runs
