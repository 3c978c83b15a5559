"""The corpus of public files, which is not part of the project.

Each ``expected*.json`` under $WAYPOST_CORPUS lists files, with their tensors or their refusal.
"""

import json
import os
import re
from pathlib import Path

BESIDE_CHECKOUT = Path(__file__).resolve().parents[3] / "shared" / "corpus"
FOLDER = Path(os.environ.get("WAYPOST_CORPUS", BESIDE_CHECKOUT))
CASES = {
    str(listing.parent.relative_to(FOLDER) / case["path"]): case
    for listing in sorted(FOLDER.rglob("expected*.json"))
    for case in json.loads(listing.read_text())
}

# A listing gives each part of a split GGUF model its own tensors, and Waypost gives those of all.
MODELS = {}
for name, case in CASES.items():
    if (part := re.fullmatch(r"(.*)-\d{5}-of-\d{5}\.gguf", name)) and "tensors" in case:
        MODELS.setdefault(part[1], {}).update(case["tensors"])
        case["tensors"] = MODELS[part[1]]
