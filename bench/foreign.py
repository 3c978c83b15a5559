"""Another tool's file without that tool: `waypost show` beside torch, and the memory of `convert`.

The file is a torch.save of GPT-2 small with AdamW's moments, 1.49 GB. Every figure is for a new
process, with the file in the page cache.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

# Runs in a process of its own: a child inherits its parent's peak memory, so this one stays small.
WRITE = """
import sys, torch
layer = {"ln_1": [768], "attn.c_attn": [768, 2304], "attn.c_proj": [768, 768],
         "ln_2": [768], "mlp.c_fc": [768, 3072], "mlp.c_proj": [3072, 768]}
shapes = {"wte.weight": [50257, 768], "wpe.weight": [1024, 768],
          "ln_f.weight": [768], "ln_f.bias": [768]}
for i in range(12):
    for name, shape in layer.items():
        shapes |= {f"h.{i}.{name}.weight": shape, f"h.{i}.{name}.bias": shape[-1:]}
moments = {i: {"exp_avg": torch.rand(shape), "exp_avg_sq": torch.rand(shape)}
           for i, shape in enumerate(shapes.values())}
model = {name: torch.rand(shape) for name, shape in shapes.items()}
torch.save({"model": model, "optimizer": {"state": moments}}, sys.argv[1])
"""


def run(*command: str | Path) -> tuple[float, float]:
    """The seconds that a command took, and its peak memory in MiB."""
    words = [str(word) for word in command]
    silence = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    start = time.perf_counter()
    _, status, usage = os.wait4(
        os.posix_spawnp(words[0], words, os.environ, file_actions=silence), 0
    )
    if status:
        sys.exit(f"Failed: {' '.join(words)}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def compare_show(waypost: str, source: Path, rounds: int) -> None:
    load = "import sys, torch; torch.load(sys.argv[1])"
    commands = [(waypost, "show", str(source)), (sys.executable, "-c", load, str(source))]
    _warm_up, *times = [[run(*command)[0] for command in commands] for _ in range(rounds + 1)]
    show_s, torch_s = (statistics.median(column) for column in zip(*times, strict=True))
    print(f"{'waypost show':<32}{show_s:8.3f} s")
    print(
        f"{'import torch; torch.load':<32}{torch_s:8.3f} s  ({torch_s / show_s:.0f} times as long)"
    )


def measure_convert(waypost: str, source: Path) -> None:
    out = source.parent / "out"
    for label, name, *options in [
        ("Waypost", "checkpoint"),
        ("safetensors", "model.safetensors"),
        ("npz", "model.npz"),
        ("bfloat16, transposed", "model.safetensors", "--cast", "bfloat16", "--transpose", "*"),
    ]:
        seconds, peak_mib = run(waypost, "convert", source, out / name, *options)
        print(f"{'convert to ' + label:<32}{seconds:8.3f} s  {peak_mib:4.0f} MiB at most")
        shutil.rmtree(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    built = Path(__file__).resolve().parents[1] / "build" / "waypost"
    parser.add_argument("--waypost", default=str(built) if built.exists() else "waypost")
    parser.add_argument("--folder", default=".", help="on the disk to measure; needs 3 GB")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        source = Path(folder, "gpt2.pt")
        run(sys.executable, "-c", WRITE, source)
        print(f"{source.name}: {source.stat().st_size / 1e9:.2f} GB")
        compare_show(arguments.waypost, source, arguments.rounds)
        measure_convert(arguments.waypost, source)


if __name__ == "__main__":
    main()
