"""Grounding on synthetic scenes of three shapes each: python -m benchmarks.drawn_grounding"""

import loopclip
from loopclip.distill.demo import save_crowded_scenes
from loopclip.ledgers.summary import summarize_adaptation_rows
from loopclip.runtime.console import print_rows
from loopclip.runtime.workspace import Workspace

if __name__ == "__main__":
    loopclip.demo()  # leaves its bank as the newest
    student = loopclip.distill(student="1b4i", steps=200, name="drawn-student")
    data = save_crowded_scenes(Workspace().directory / "demo/synthetic-crowded", 4000)
    rows = loopclip.adapt_ground(student.name, data=data, name="drawn-ground")
    print_rows(summarize_adaptation_rows(rows))
