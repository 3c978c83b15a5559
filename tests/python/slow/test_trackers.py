"""The recipe on the SLURM page keeps TensorBoard's curve whole through a kill."""

import re
import subprocess
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from conftest import ROOT


def test_a_curve_has_each_step_once(tmp_path):
    page = (ROOT / "docs/slurm.md").read_text()
    (recipe,) = [
        code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "Writer" in code
    ]

    def killed_at(step, flushed):
        ending = f"{'writer.flush(); ' * flushed}import os; os.kill(os.getpid(), 9)"
        line = "        run.advance(loss=loss)\n"
        return recipe.replace(line, f"{line}        if run.step == {step}: run.wait(); {ending}\n")

    for code, status in [(killed_at(37, False), -9), (killed_at(75, True), -9), (recipe, 0)]:
        assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == status
    (folder,) = (tmp_path / "boards").iterdir()
    curve = EventAccumulator(str(folder)).Reload().Scalars("loss")
    assert [point.step for point in curve] == list(range(1, 101))
