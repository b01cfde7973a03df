"""--recipe both: one run that trains its image tower and then its text tower."""

import torch

from loopclip.distill.runs.checkpoint import load_run_config
from loopclip.distill.train.job import prepare_job
from loopclip.distill.train.request import DistillRequest
from tests.distill.test_resume import interrupt_at_step
from tests.distill.test_texts import LINES, write_lines


def select_tensors(state_dict, prefix):
    return {name: tensor for name, tensor in state_dict.items() if name.startswith(prefix)}


def test_towers_equal_those_trained_alone_without_captions(train, build, scenes, weights, tmp_path):
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    for index, path in enumerate(sorted(scenes.rglob("*.png"))[:40]):
        (image_directory / f"{index}.png").write_bytes(path.read_bytes())
    bank = build(tmp_path, data=image_directory, texts=write_lines(tmp_path / "log.txt", LINES[:100]), options=None)
    settings = {"bank": bank, "student": None, "steps": 3}
    with interrupt_at_step(4):
        train(**settings | {"steps": 6}, recipe="both", text_speedup=2)
    both = train(**settings | {"steps": 6}, recipe="both", text_speedup=2)
    alone = weights(train(**settings)) | select_tensors(
        weights(train(**settings, recipe="text", text_speedup=2)), "text."
    )
    torch.testing.assert_close(weights(both), alone, rtol=0, atol=0)
    assert {row["dataset"] for row in both.scores} == {"holdout", "texts"}


def test_each_tower_gets_the_budget_and_rate_that_it_has_alone(fine_grid_bank, tmp_path):
    def plan_stages(**options):
        request = DistillRequest(bank=fine_grid_bank, epochs=400, device="cpu", home=tmp_path, **options)
        stages = prepare_job(request).run_config.split_stages()
        keys = {"steps", "warmup_steps", "relative_lr", "optimiser", "batch_size"}
        return [(stage.shape.trained_towers, stage.settings.model_dump(include=keys)) for stage in stages]

    assert plan_stages(recipe="both", speedup=40) == plan_stages(speedup=40) + plan_stages(
        recipe="text", text_speedup=4
    )


def test_term_that_pairs_the_towers_trains_them_together(train):
    run_config = load_run_config(train(recipe="both", arm="clipkd", steps=1).folder)
    assert [len(stage.shape.trained_towers) for stage in run_config.split_stages()] == [2]
