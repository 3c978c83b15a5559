"""Work grows with the number of names, and not with its square. Comparisons are counted."""

import os
import subprocess
import sys

import numpy as np
import pytest

import waypost
from command_support import command

COUNTER = r"""
#include <stdio.h>
static unsigned long calls;
int strcmp(const char *a, const char *b) {
    calls++;
    while (*a && *a == *b) { a++; b++; }
    return (unsigned char)*a - (unsigned char)*b;
}
__attribute__((destructor)) static void report(void) { fprintf(stderr, "\n%lu\n", calls); }
"""
JOB = """
import sys, numpy, waypost
state = dict(w=numpy.zeros(1))
metrics = {f"class/{i}": i for i in range(int(sys.argv[2]))}
with waypost.Run(sys.argv[1], state, every_steps=1) as run:
    for _ in range(3):
        state["w"] += 1
        run.advance(metrics)
waypost.annotate(run.checkpoints()[0].path, metrics)
"""
NAMES = 2000


def test_many_metrics_are_not_compared_with_each_other(tmp_path):
    library, folder = tmp_path / "counter.so", tmp_path / "run"
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(compiler, input=COUNTER, text=True, check=True)

    def comparisons(*words):
        counted = os.environ | {"LD_PRELOAD": f"{os.getenv('LD_PRELOAD', '')} {library}"}
        done = subprocess.run(words, env=counted, capture_output=True, text=True, check=True)
        return int(done.stderr.split()[-1])

    few = comparisons(sys.executable, "-c", JOB, tmp_path / "few", "1")
    assert comparisons(sys.executable, "-c", JOB, folder, str(NAMES)) - few < 100 * NAMES
    program = command("--version").args[0]
    for words in ["ls"], ["show"], ["log"], ["log", "--csv"]:
        assert 0 < comparisons(program, *words, folder) < 100 * NAMES, words


def test_a_refusal_does_not_compare_the_entries_with_each_other(tmp_path):
    class Name(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Name.comparisons += 1
            return str.__eq__(self, other)

    with waypost.Run(tmp_path, {f"a.{i}": np.zeros(1) for i in range(500)}) as run:
        run.save()
    with pytest.raises(waypost.MismatchError, match="Try rename"):
        waypost.Run(tmp_path, {Name(f"b.{i}"): np.zeros(1) for i in range(500)})
    assert Name.comparisons < 50 * 500
