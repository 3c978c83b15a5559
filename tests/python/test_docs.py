"""The examples in the docs run, and their links lead somewhere."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from environments import python_of

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
SLOW_IMPORT = re.compile(
    r"\b(import|from) +(waypost\.)?"
    r"(tensorflow|jax|flax|optax|keras|lightning|transformers|mxnet|peft|orbax|torch.utils.tensorboard)\b"
)

# A page's Python blocks share the main module, as if a reader had pasted them into one script.
RUNNER = """
def run_page():
    import json, os, subprocess, sys, textwrap
    for language, line, code in json.loads(os.environ.pop("PAGE_BLOCKS")):
        code = "\\n" * line + textwrap.dedent(code)
        if language == "python":
            exec(compile(code, os.environ["PAGE"], "exec"), globals())
        else:
            sys.stdout.flush()
            subprocess.run(["bash", "-e", "-c", code, os.environ["PAGE"]], check=True)
run_page()
"""


def examples(page):
    text = page.read_text()
    return [
        (found[2], text.count("\n", 0, found.start(3)), found[3])
        for found in FENCE.finditer(text)
        if found[2] in ("python", "sh")
    ]


def run_examples(page, folder):
    needs_mxnet = any("import mxnet" in code for _, _, code in examples(page))
    python = python_of("oldest-torch" if needs_mxnet else "newest")
    path = os.pathsep.join([str(python.parent), os.environ["PATH"]])
    page_facts = {"PAGE": str(page), "PAGE_BLOCKS": json.dumps(examples(page))}
    return subprocess.run(
        [python, "-c", RUNNER],
        cwd=folder,
        env={**os.environ, **page_facts, "PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    for link in re.findall(r"\]\((?![a-z]+:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (
            anchor and target.suffix == ".md" and anchor not in anchors(target)
        ):
            yield link


def name_of(page):
    return str(page.relative_to(ROOT))


def as_case(page):
    slow = any(SLOW_IMPORT.search(code) for _, _, code in examples(page))
    return pytest.param(page, id=name_of(page), marks=[pytest.mark.slow] if slow else [])


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if examples(page)])
def test_the_examples_of_a_page_run(page, tmp_path):
    result = run_examples(page, tmp_path)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_of_a_page_resolve(page):
    assert list(broken_links(page)) == []


@pytest.mark.parametrize(
    ("ending", "works"),
    [("", True), ("```sh\nfalse\ntrue\n```\n", False), ("- Or:\n  ```python\n  y\n  ```\n", False)],
)
def test_blocks_run_in_order_and_a_broken_one_is_noticed(ending, works, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 'a'\n```\n```sh\nprintf a > file\n```\n```console\n$ false\n```\n"
        f"```python\nassert open('file').read() == x\n```\n{ending}"
    )
    assert (run_examples(page, tmp_path).returncode == 0) == works


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `a` b\n[1](page.md#the-a-b) [2](#c) [3](gone.md) [4](https://a.test)\n")
    assert list(broken_links(page)) == ["#c", "gone.md"]
