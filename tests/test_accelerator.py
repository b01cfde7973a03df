"""Every command on a fake accelerator that has the restrictions of both CUDA and MPS.

Its tensors report the `meta` device and keep their values on the CPU. Mixing them with host tensors raises, as do
float64 and a non-blocking upload. Every synchronization is counted, and a training step that a CUDA graph would
capture must repeat the same operators. With a GPU, the commands also run on that.
"""

import gc
import sys
import weakref
from collections import Counter

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

import loopclip
from loopclip.distill.demo import save_crowded_scenes
from loopclip.distill.train import data
from loopclip.distill.train import trainer as trainer_module
from loopclip.distill.train.cuda_graph import EAGER_CALL_COUNT
from loopclip.distill.train.device_table import DeviceTable
from loopclip.distill.train.recorder import Recorder
from loopclip.distill.train.trainer import Trainer
from loopclip.runtime import device
from tests.captured_settings import CAPTURED_SETTINGS

aten = torch.ops.aten
FAKE_DEVICE = torch.device("meta")
HOST_INDEX_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
SYNCHRONIZING_OPERATORS = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.equal,
    aten._unique2,
    aten._linalg_check_errors,
}
SYNC_COUNTS = Counter()
ACTIVE_TRACES = []  # lists that collect each operator on the device, with its arguments

pytestmark = pytest.mark.filterwarnings("ignore:.*meta")


class FakeDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype == torch.float64:
            raise TypeError("MPS has no float64")
        layout = (host.shape, host.stride(), host.storage_offset())
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=FAKE_DEVICE)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch_operator(operator, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, spec):
        return format(self.cpu(), spec)


class FakeDeviceMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch_operator(operator, args, kwargs or {})


def is_on_device(value):
    return isinstance(value, FakeDeviceTensor)


def dispatch_operator(operator, args, kwargs):
    """Check `operator` against the device's restrictions, count any synchronization, and run it on the CPU."""
    packet = operator.overloadpacket
    target_device = kwargs.get("device")
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    reads_device = any(map(is_on_device, inputs))
    if not reads_device and target_device != FAKE_DEVICE:
        return operator(*args, **kwargs)

    writes_device = is_on_device(args[0]) if packet is aten.copy_ else target_device in (None, FAKE_DEVICE)
    indices = []
    if packet in HOST_INDEX_OPERATORS and is_on_device(args[0]):
        indices = [index for index in args[1] if index is not None]
    has_host_input = any(
        tensor.ndim and not is_on_device(tensor) and not any(tensor is index for index in indices) for tensor in inputs
    )
    if reads_device and has_host_input and packet not in (aten.copy_, aten._to_copy):
        raise RuntimeError(f"{operator} mixes host and device tensors")
    if kwargs.get("non_blocking") and not reads_device:
        raise RuntimeError("MPS may read this tensor after it is freed")
    has_synchronizing_index = any(index.dtype == torch.bool or not is_on_device(index) for index in indices)
    if packet in SYNCHRONIZING_OPERATORS or not writes_device or has_synchronizing_index:
        SYNC_COUNTS[operator] += 1
    for trace in ACTIVE_TRACES:
        if has_host_input:
            raise AssertionError(f"{operator} uploads a tensor during a capture")
        trace.append((operator, describe_arguments((args, kwargs))))

    host_args, host_kwargs = tree_map_only(FakeDeviceTensor, lambda tensor: tensor.host, (args, kwargs))
    result = operator(*host_args, **host_kwargs | ({"device": torch.device("cpu")} if target_device else {}))
    if torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, args, kwargs, FakeDeviceTensor(result))
    if operator._schema.is_mutable and result is host_args[0]:
        return args[0]
    return tree_map_only(torch.Tensor, FakeDeviceTensor, result) if writes_device else result


def describe_arguments(arguments):
    """Return what a CUDA graph fixes of `arguments`: the shapes of device tensors, and the values of all others."""

    def describe(value):
        if is_on_device(value):
            return value.shape, value.dtype
        return value.item() if isinstance(value, torch.Tensor) else value

    return [describe(leaf) for leaf in tree_leaves(arguments)]


class FakeGraphRunner:
    """Stands in for CudaGraphRunner. From the call that it would capture, every call must run the same operators."""

    def __init__(self):
        self.signature = None
        self.call_count = 0
        self.graph = None

    def release_graph(self):
        """Keep the trace, which tests read after the last step."""

    def run(self, function, batch, get_state):
        if describe_arguments(batch) != self.signature:
            self.__init__()
            self.signature = describe_arguments(batch)
        self.call_count += 1
        if self.call_count <= EAGER_CALL_COUNT:
            return function(batch)
        SYNC_COUNTS.clear()
        ACTIVE_TRACES.append(trace := [])
        try:
            function(batch)
        finally:
            ACTIVE_TRACES.clear()
        assert not SYNC_COUNTS, "the step synchronizes during a capture"
        self.graph = self.graph or trace
        assert trace == self.graph, "an operator or a Python scalar changes between steps"


@pytest.fixture
def fake_accelerator(monkeypatch, bank):
    """Resolve every --device except cpu to the fake device, and fail a training step that synchronizes."""
    train_step = Trainer.train_step
    create_tensor = torch.tensor
    init_autocast = torch.autocast.__init__

    def run_step_without_sync(trainer, batch):
        SYNC_COUNTS.clear()
        train_step(trainer, batch)
        assert not SYNC_COUNTS
        tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]
        assert set(map(is_on_device, tensors)) == {trainer.device_context.device == FAKE_DEVICE}

    monkeypatch.setattr(Trainer, "train_step", run_step_without_sync)
    monkeypatch.setattr(trainer_module, "GRAPH_RUNNERS", {FAKE_DEVICE.type: FakeGraphRunner})
    monkeypatch.setattr(device, "resolve_device", lambda name: torch.device("cpu") if name == "cpu" else FAKE_DEVICE)
    monkeypatch.setattr(device.DeviceContext, "synchronize", lambda _: None)
    # For `meta`, torch implements these below the dispatcher or not at all.
    monkeypatch.setattr(torch, "tensor", lambda *args, device=None, **kwargs: create_tensor(*args, **kwargs).to(device))
    monkeypatch.setattr(
        torch.autocast,
        "__init__",
        lambda self, device_type, *args, **kwargs: init_autocast(self, "cpu", *args, **kwargs),
    )
    monkeypatch.setattr(torch.inference_mode, "__enter__", lambda self: torch.no_grad.__enter__(self))
    monkeypatch.setattr(torch.inference_mode, "__exit__", lambda self, *_: torch.set_grad_enabled(self.prev) and None)
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_: None)
    with FakeDeviceMode():
        yield
    _device_constructors.cache_clear()  # or `with torch.device(…)` would keep the patched torch.tensor


@pytest.fixture
def cuda(monkeypatch, bank):
    """Use the real CUDA device, and fail a training step that synchronizes."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    train_step = Trainer.train_step

    def run_step_without_sync(trainer, batch):
        is_capture_step = trainer.graph_runner and trainer.graph_runner.call_count == EAGER_CALL_COUNT
        torch.cuda.set_sync_debug_mode("default" if is_capture_step else "error")  # that step checks its replay
        try:
            train_step(trainer, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "train_step", run_step_without_sync)


@pytest.fixture(params=["fake_accelerator", "cuda"])
def accelerator(request):
    request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("invalid_operation", "message"),
    [
        (lambda tensor: tensor + torch.ones(2), "mixes"),
        (lambda tensor: tensor.double(), "float64"),
        (lambda _: torch.ones(2).to(FAKE_DEVICE, non_blocking=True), "freed"),
    ],
)
def test_fake_accelerator_rejects_invalid_operations(fake_accelerator, invalid_operation, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        invalid_operation(torch.ones(2, device=FAKE_DEVICE))


@pytest.mark.parametrize(
    "operation", [torch.Tensor.cpu, lambda tensor: tensor.sum().item(), lambda tensor: tensor[tensor > 0]]
)
def test_fake_accelerator_counts_synchronizations(fake_accelerator, operation):
    SYNC_COUNTS.clear()
    operation(torch.ones(2, device=FAKE_DEVICE))
    assert SYNC_COUNTS.total() == 1


@pytest.mark.parametrize(
    ("step_function", "message"),
    [
        (lambda tensor, _: tensor.sum().item(), "synchronizes"),
        (lambda tensor, _: tensor.add_(torch.ones(2).to(FAKE_DEVICE)), "uploads"),
        (lambda tensor, step: tensor.mul_(1 / (step + 1)), "changes between steps"),
        (lambda tensor, step: tensor.mul_(torch.full((), step)), "changes between steps"),
    ],
)
def test_fake_graph_rejects_what_capture_forbids(fake_accelerator, step_function, message):
    runner = FakeGraphRunner()
    tensor = torch.ones(2, device=FAKE_DEVICE)
    with pytest.raises(AssertionError, match=message):
        for step in range(EAGER_CALL_COUNT + 2):
            runner.run(lambda batch, step=step: step_function(batch, step), tensor, list)


@pytest.fixture
def run_steps(train, partly_captioned_bank, monkeypatch):
    """A function that runs the steps of `distill` on the accelerator without scoring, and returns the trainer."""

    def stop_run(_, trainer):
        raise InterruptedError(trainer)

    def run_training_steps(**settings):
        with pytest.raises(InterruptedError) as interruption:
            train(device="auto", stages=False, fit_head=False, **{"bank": partly_captioned_bank} | settings)
        return interruption.value.args[0]

    monkeypatch.setattr(Recorder, "calibrate_student", stop_run)
    return run_training_steps


@pytest.mark.parametrize("name", CAPTURED_SETTINGS)
def test_training_step_can_be_captured(fake_accelerator, run_steps, monkeypatch, name):
    if name == "mini":  # as for a bank that is too large to crop on the device
        monkeypatch.setattr(data, "DEVICE_CROP_MEMORY_FRACTION", 0)
    step_count = EAGER_CALL_COUNT + 2
    runner = run_steps(steps=step_count, batch_size=32, **CAPTURED_SETTINGS[name]).graph_runner
    assert runner.graph and runner.call_count == step_count


def test_step_is_captured_again_after_patch_dropout(fake_accelerator, run_steps, fine_grid_bank):
    settings = {"inherit": False, "width": 32, "image_size": 32, "light_steps": 3, "light_patches": 0.5}
    runner = run_steps(bank=fine_grid_bank, steps=6, **settings).graph_runner
    assert runner.graph and runner.call_count == 3


@pytest.mark.parametrize("name", ["paper", "text"])
def test_weights_do_not_depend_on_free_memory(accelerator, run_steps, monkeypatch, name):
    upload_tables = data.BatchDataset.upload_tables
    is_uploaded = []

    def record_upload(*arguments):
        is_uploaded.append(upload_tables(*arguments))
        return is_uploaded[-1]

    monkeypatch.setattr(data.BatchDataset, "upload_tables", record_upload)
    settings = CAPTURED_SETTINGS[name] | {"steps": 2, "batch_size": 64, "micro_batch": 64}
    expected = run_steps(name="resident", **settings).get_checkpoint_state()
    monkeypatch.setattr(device.DeviceContext, "get_free_memory_bytes", lambda _: 0)
    actual = run_steps(name="streamed", **settings).get_checkpoint_state()
    assert is_uploaded == [True, False]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_large_student_trains_without_graph_and_frees_its_tables(fake_accelerator, run_steps, monkeypatch, request):
    upload_rows = DeviceTable.upload_rows
    references = []

    def record_upload(table, *arguments):
        upload_rows(table, *arguments)
        references.append(weakref.ref(table.uploaded_rows))

    monkeypatch.setattr(DeviceTable, "upload_rows", record_upload)
    monkeypatch.setattr(trainer_module, "MAX_CAPTURED_WEIGHT_FRACTION", 0)
    gc.disable()
    request.addfinalizer(gc.enable)
    trainer = run_steps(steps=2, batch_size=64)
    assert trainer.graph_runner is None
    assert all(parameter.grad is None for parameter in trainer.parameters())
    assert references and all(reference() is None for reference in references)


def test_build_bank_matches_cpu(accelerator, build, bank, tmp_path):
    built = build(tmp_path, name="scenes", views=2, tokens="grid:2", device="auto", batch_size=8)
    extended = loopclip.add_to_bank(views=3, precision="fp32", home=tmp_path)
    rows = bank.get_split_rows("train")
    assert built.read_encoded_images(rows) == bank.read_encoded_images(rows)
    for kind in ("params", "pooled", "layers"):
        expected = bank.read_features(kind, rows, 1)
        torch.testing.assert_close(extended.read_features(kind, rows, 1), expected, atol=4e-3, rtol=2e-3)
    assert extended.read_features("pooled", rows, 2).any()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"width": 16, "text": "1b2i", "micro_batch": 6},
        {"recipe": "paper", "width": 16, "text": "1b2i", "loss": "infonce=1,clip=1,crd=1,icl=1,am=1"},
        {"recipe": "mini", "width": 16, "patch_size": 8, "image_size": 32},
    ],
    ids=["default", "narrow", "paper", "mini"],
)
def test_distill_weight_updates_match_cpu(accelerator, assert_trains_as_cpu, settings):
    assert_trains_as_cpu("auto", steps=2, **settings)


def test_inference_commands_match_cpu(accelerator, train, bank, scenes, tmp_path):
    run = train(width=32, steps=1)

    def collect_outputs(device_name):
        options = {"precision": "fp32", "bank": bank, "home": tmp_path, "device": device_name}
        embeddings_path = tmp_path / f"{device_name}.parquet"
        loopclip.embed(run, scenes / "test", out=embeddings_path, **options)
        return [
            loopclip.evaluate(run, **options)[-1]["agree_cos"],
            loopclip.score(run, scenes, **options)["zero_shot"],
            *(row["class"] for row in loopclip.classify(run, scenes / "test", classes=["ring", "cross"], **options)),
            *(row["key"] for row in loopclip.search_bank("a ring", top=3, **options)),
            *pq.read_table(embeddings_path)["embedding"][0].as_py(),
        ]

    assert collect_outputs("auto") == pytest.approx(collect_outputs("cpu"), abs=1e-3)


def test_adapt_commands_update_their_adapters(accelerator, train, bank, tmp_path):
    run = train(width=32, steps=1)
    options = {"precision": "fp32", "bank": bank, "home": tmp_path}
    for adapt in (loopclip.adapt_fewshot, loopclip.adapt_unlearn):
        adaptation = adapt(run, shots=1, steps=1, seeds=0, **options)
        tensors = load_file(adaptation.folders[0] / "adapter.safetensors")
        factors = {name: tensor for name, tensor in tensors.items() if name.endswith(("/up", "/down"))}
        assert adaptation[0]["trainable_params"] == sum(tensor.numel() for tensor in factors.values()) > 0
        # LoRA's up matrices are initialized to zero.
        assert [name for name, tensor in factors.items() if not tensor.any()] == []
    boxes_path = save_crowded_scenes(tmp_path / "crowded", 20)
    image = next((tmp_path / "crowded").rglob("*.png"))
    for method in ("head", "hivg"):
        settings = {"method": method, "epochs": 1, "batch_size": 16, "width": 64, "layers": 1}
        grounder = loopclip.adapt_ground(run, data=boxes_path, **settings, **options)
        boxes = [loopclip.locate(grounder, image, "a ring", device=name, **options) for name in ("auto", "cpu")]
        assert boxes[0] == pytest.approx(boxes[1], abs=0.1)
