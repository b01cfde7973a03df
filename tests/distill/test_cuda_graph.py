"""CudaGraphRunner's check of its first replay, with a fake graph on the CPU. tests/test_cuda.py uses a real one."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from loopclip.distill.train.cuda_graph import EAGER_CALL_COUNT, MAX_QUEUED_REPLAYS, CudaGraphRunner
from loopclip.distill.train.trainer import GRAPH_RUNNERS, Trainer


@pytest.mark.parametrize("replay_kind", ["faithful", "no-op", "failing"])
def test_fake_graph_gives_eager_weights_and_is_kept_only_if_faithful(train, weights, monkeypatch, capsys, replay_kind):
    step_count = EAGER_CALL_COUNT + MAX_QUEUED_REPLAYS + 2
    expected = weights(train(name="eager", steps=step_count))
    replay_count = 0
    runners = []
    event = Mock()

    def capture_fake_graph(runner, function, batch):
        if replay_kind == "failing":
            raise RuntimeError("capture failed")
        runner.static_batch = batch
        runners.append(runner)

        def replay():
            nonlocal replay_count
            replay_count += 1
            if replay_kind == "faithful":
                function(runner.static_batch)

        return SimpleNamespace(replay=replay)

    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(record_event=lambda: event))
    monkeypatch.setitem(GRAPH_RUNNERS, "cpu", CudaGraphRunner)
    monkeypatch.setattr(Trainer, "_has_static_step", lambda _: True)
    monkeypatch.setattr(CudaGraphRunner, "_run_on_side_stream", lambda _, function: function())
    monkeypatch.setattr(CudaGraphRunner, "_capture", capture_fake_graph)
    torch.testing.assert_close(weights(train(name="graph", steps=step_count)), expected, rtol=0, atol=0)
    assert replay_count == {"faithful": step_count - EAGER_CALL_COUNT, "no-op": 1, "failing": 0}[replay_kind]
    assert event.synchronize.call_count == (replay_kind == "faithful")
    assert all(runner.graph is None and runner.static_batch is None for runner in runners)
    assert ("without a CUDA graph" in capsys.readouterr().err) == (replay_kind != "faithful")
