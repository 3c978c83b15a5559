"""Files from real frameworks and other people, against the values that their own readers gave.

The files are not part of the project. Each ``expected*.json`` under $WAYPOST_CORPUS lists cases.
"""

import hashlib
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

import waypost

BESIDE_CHECKOUT = Path(__file__).resolve().parents[3] / "shared" / "corpus"
CORPUS = Path(os.environ.get("WAYPOST_CORPUS", BESIDE_CHECKOUT))
CASES = {
    listing.parent / case["path"]: case
    for listing in sorted(CORPUS.rglob("expected*.json"))
    for case in json.loads(listing.read_text())
}


def describe(path):
    with waypost.open(path) as tensors:
        return {
            name: (entry.dtype, list(entry.shape), hashlib.sha256(entry.tobytes()).hexdigest())
            for name, entry in tensors.items()
        }


def check_refusal(path, words):
    with pytest.raises(waypost.Error) as refusal:
        describe(path)
    # Some files are named after what is wrong with them.
    cause = str(refusal.value) if "." in words else str(refusal.value).replace(str(path), "")
    assert re.search(re.escape(words), cause, re.IGNORECASE)


# With no corpus there is no case, which pytest would report as a skipped test.
if CASES:

    @pytest.mark.parametrize("path", CASES, ids=lambda path: str(path.relative_to(CORPUS)))
    def test_file_gives_its_values_or_its_refusal(path):
        case = CASES[path]
        verify = subprocess.run(["waypost", "verify", path], capture_output=True, text=True)
        if "error" in case:
            check_refusal(path, case["error"])
            assert verify.returncode in (1, 3)
            assert case["error"].lower() in (verify.stdout + verify.stderr).lower()
            return
        expected = case["tensors"].items()
        assert describe(path) == {
            name: (facts["dtype"], facts["shape"], facts["sha256"]) for name, facts in expected
        }
        if path.suffix in (".h5", ".keras"):
            assert verify.returncode == 3
            assert "h5py" in verify.stderr
        else:
            assert verify.returncode == 0, verify.stderr
