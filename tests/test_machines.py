"""Other machines, all mocked: older GPUs and drivers, fp16, forked decoders and NFS."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import loopclip
from loopclip import UserError
from loopclip.bank.store.reader import Bank
from loopclip.bank.write import workers
from loopclip.bank.write.extractor import Extractor
from loopclip.distill.train import data, planner, recorder, trainer
from loopclip.distill.train.job import prepare_job
from loopclip.distill.train.request import DistillRequest
from loopclip.distill.train.trainer import Trainer
from loopclip.models.transformer import LoopedTransformer, forward_block
from loopclip.runtime.device import create_device_context, handle_out_of_memory

requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="only Linux decodes in processes")


def mock_gpu(monkeypatch, capability, error_message=None):
    """Make torch report one GPU of `capability`, whose first kernel raises `error_message` if that is given."""

    def create_ones(size, device):
        if error_message:
            raise RuntimeError(error_message)
        return torch.zeros(size)

    return_values = {"device_count": 1, "current_device": 0, "set_device": None, "get_device_name": "Card"}
    return_values |= {"get_device_capability": capability, "is_bf16_supported": capability >= (8, 0)}
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    monkeypatch.setattr(torch, "ones", create_ones)


@pytest.mark.parametrize(
    ("major_capability", "distributed_precision", "default_precision"),
    [(6, "fp32", "fp32"), (7, "fp16", "fp32"), (8, "bf16", "bf16")],
)
def test_auto_precision_follows_gpu_generation(monkeypatch, major_capability, distributed_precision, default_precision):
    mock_gpu(monkeypatch, (major_capability, 5))
    assert create_device_context(distributed=True).precision == distributed_precision
    assert create_device_context().precision == default_precision


@pytest.mark.parametrize(
    ("capability", "error_message", "expected_message"),
    [
        ((8, 6), "The NVIDIA driver on your system is too old (found version 12020).", "driver is too old.*cu126"),
        ((6, 0), "CUDA error: no kernel image is available for execution on the device\nMore", "the Card.*cu126"),
        ((12, 0), "CUDA error: no kernel image is available for execution on the device", "the Card.*cu130"),
        ((8, 0), "CUDA error: out of memory", "other programs"),
        ((8, 0), "CUDA error: CUDA-capable device(s) is/are busy or unavailable", "busy.*--device cpu"),
    ],
)
def test_unusable_gpu_raises_user_error(monkeypatch, capability, error_message, expected_message):
    mock_gpu(monkeypatch, capability, error_message)
    with pytest.raises(UserError, match=expected_message):
        create_device_context()


def test_mps_out_of_memory_raises_user_error():
    with pytest.raises(UserError, match="device ran out of memory"), handle_out_of_memory("Lower --batch-size."):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 8.9 GiB, other allocations: 1 GiB)")


def test_fp16_preserves_small_gradients_and_resumes_with_its_loss_scale(train, weights, monkeypatch):
    # With a large epsilon Adam's step is proportional to the gradient, which at this loss weight underflows in fp16.
    options = {"loss": "infonce=1e-6", "optimiser": "adamw", "eps": 1e-5, "lr": 0.1, "weight_decay": 0, "width": 16}
    initial_kernel = weights(train(**options, steps=0))["visual.kernel"]
    fp32_update = weights(train(**options))["visual.kernel"] - initial_kernel
    fp16_update = weights(train(**options, precision="fp16"))["visual.kernel"] - initial_kernel
    assert torch.cosine_similarity(fp32_update.flatten(), fp16_update.flatten(), 0) > 0.98

    overflow_options = {"loss": "infonce=100", "precision": "fp16", "steps": 16, "width": 16}
    train_step = Trainer.train_step

    def interrupt_at_step_10(self, batch):
        if self.step == 10:
            assert self.scaler.get_scale() < 2**16
            raise InterruptedError
        train_step(self, batch)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(recorder, "CHECKPOINT_SECONDS", 0)
        patch.setattr(Trainer, "train_step", interrupt_at_step_10)
        train(**overflow_options, name="resumed")
    actual = weights(train(**overflow_options, name="resumed"))
    expected = weights(train(**overflow_options, name="uninterrupted"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not torch.equal(expected["visual.kernel"], initial_kernel)


@pytest.mark.parametrize(
    ("overflowing_module", "expected_precision"),
    [(None, "fp16"), ("visual.transformer", "fp32"), ("transformer", "fp32")],
)
def test_build_falls_back_to_fp32_if_teacher_overflows_fp16(
    build, make_teacher, monkeypatch, tmp_path, overflowing_module, expected_precision
):
    teacher = make_teacher()
    if overflowing_module:
        (weights_path,) = Path(teacher.removeprefix("local-dir:")).glob("*.safetensors")
        state_dict = {name: tensor.clone() for name, tensor in load_file(weights_path).items()}
        state_dict[f"{overflowing_module}.resblocks.0.mlp.c_fc.bias"][0] = 1e5
        save_file(state_dict, weights_path)
    device_context = create_device_context("cpu", "fp16")
    monkeypatch.setattr("loopclip.bank.write.build.create_device_context", lambda *_, **__: device_context)
    revision = build(tmp_path, teacher=teacher, precision="auto", limit=20).revision
    assert revision.precision == expected_precision
    assert revision.check_cosine > 0.999


def test_block_compiles_for_many_shapes_on_another_thread(bank, monkeypatch, tmp_path):
    """Dynamo traces the real block. Only Inductor's code generation is replaced, since it takes minutes."""
    graphs = []
    compile_function = torch.compile

    def record_graph(graph_module, example_inputs):
        graphs.append(graph_module)
        return graph_module.forward

    monkeypatch.setattr(
        torch, "compile", lambda function, options, **kwargs: compile_function(function, backend=record_graph, **kwargs)
    )
    for module in (planner, trainer):
        monkeypatch.setattr(module, "has_compiler", lambda _: True)
    job = prepare_job(DistillRequest(bank=bank, compile=True, device="cpu", home=tmp_path))
    tower_config = job.run_config.shape.vision
    generator = torch.Generator().manual_seed(0)
    stack = LoopedTransformer(tower_config, generator).requires_grad_(False)
    block_arguments = (stack.get_layer_weights()[0], stack.block_config)
    inputs = [torch.randn(batch_size, 5, tower_config.width, generator=generator) for batch_size in range(2, 14)]
    with torch._dynamo.config.patch(recompile_limit=8), ThreadPoolExecutor(1) as executor:
        compiled_block = Trainer(job.run_config, job.bank, job.device_context).forward_block
        actual = list(executor.map(lambda tokens: compiled_block(tokens, *block_arguments), inputs))
    torch.testing.assert_close(actual, [forward_block(tokens, *block_arguments) for tokens in inputs])
    assert len(graphs) == len(inputs)  # one static graph for each shape, with no graph break and no eager fallback


def test_last_job_finds_parts_that_nfs_caches_as_missing(build, monkeypatch, tmp_path):
    """Job 1 runs to completion on another machine while job 0 extracts."""
    missing_paths = set()
    stale_paths = set()
    read_bytes = Path.read_bytes
    scandir = os.scandir
    extract_samples = Extractor.extract_samples

    def read_through_cache(path):
        if path in stale_paths or not path.exists():
            missing_paths.add(path)
            raise FileNotFoundError(path)
        return read_bytes(path)

    def scan_and_revalidate(directory):
        stale_paths.difference_update([path for path in stale_paths if path.parent == directory])
        return scandir(directory)

    def run_other_job_then_extract(*args):
        monkeypatch.setattr(Extractor, "extract_samples", extract_samples)
        cached_missing_paths = set(missing_paths)
        assert build(tmp_path, name="b", job="1/2") is None
        stale_paths.update(filter(Path.exists, cached_missing_paths))
        return extract_samples(*args)

    monkeypatch.setattr(Path, "read_bytes", read_through_cache)
    monkeypatch.setattr(os, "scandir", scan_and_revalidate)
    monkeypatch.setattr(Extractor, "extract_samples", run_other_job_then_extract)
    assert isinstance(build(tmp_path, name="b", job="0/2"), Bank)


@requires_fork
def test_forked_decoders_give_identical_bank(build, bank, contents, monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "should_fork_workers", lambda _: True)
    monkeypatch.setattr(workers, "get_default_worker_count", lambda _: 3)
    assert contents(build(tmp_path, name="scenes", views=2, tokens="grid:2").root) == contents(bank.root)


@pytest.mark.parametrize("should_fork", [False, pytest.param(True, marks=requires_fork)])
def test_crop_cache_gives_identical_batches_and_decodes_once(bank, monkeypatch, tmp_path, should_fork):
    job = prepare_job(DistillRequest(bank=bank, batch_size=8, epochs=9, text="1b2i", device="cpu", home=tmp_path))
    rows = job.rows[:24][::-1]  # 3 steps an epoch, and 2 epochs cover every view
    cached_dataset = data.BatchDataset(job.run_config, job.bank, rows, None, job.device_context)
    monkeypatch.setattr(data, "CROP_CACHE_MEMORY_FRACTION", 0)
    expected = [
        data.BatchDataset(job.run_config, job.bank, rows, None, job.device_context).get_batch(step)
        for step in range(12)
    ]
    monkeypatch.setattr(data, "should_fork_workers", lambda _: should_fork)
    actual = list(data.iterate_device_batches(cached_dataset, range(6), 3))
    monkeypatch.setattr(Bank, "decode_image", None)
    actual += data.iterate_device_batches(cached_dataset, range(6, 12), 2)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_adaptation_rejects_fp16(bank, tmp_path):
    with pytest.raises(UserError, match="needs loss scaling"):
        loopclip.adapt_fewshot("teacher", shots=1, steps=1, precision="fp16", bank=bank, home=tmp_path)
