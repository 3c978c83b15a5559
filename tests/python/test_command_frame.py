"""What all commands share: parsing, help, the man page, completion and safe output."""

import os
import pty
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from command_support import command, command_names, on_terminal, option_names, report

DOCS = Path(__file__).resolve().parents[2] / "docs"


@pytest.fixture
def weights(tmp_path):
    path = tmp_path / "weights.safetensors"
    save_file({"a": np.ones(3, np.float32), "b": np.ones(2), "c": np.ones(1)}, path)
    return path


def test_version_is_that_of_the_header():
    header = (DOCS.parent / "include" / "waypost.h").read_text()
    version = re.search(r'define WP_VERSION "(.*)"', header)[1]
    assert command("--version").stdout == f"waypost {version}\n"


def test_no_command_prints_the_overview_as_wrong_usage():
    assert command(status=2).stdout == command("help").stdout == command("-h").stdout


def test_every_command_explains_itself_with_an_example():
    assert {"ls", "show", "verify", "diff", "prune", "pin", "unpin", "check"} < {*command_names()}
    for name in command_names():
        text = command(name, "--help").stdout
        assert text == command("help", name).stdout
        explanation, examples = text.split("\nExample")
        assert explanation.startswith(f"Usage: waypost {name}")
        assert f"waypost {name}" in examples
        assert max(map(len, explanation.splitlines())) <= 80


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("verfy x", 'Did you mean "verify"?'),
        ("list x", 'Did you mean "ls"?'),
        ("help pruen", 'Did you mean "prune"?'),
        ("--json ls x", "A command must come first"),
        ("prune x --keep-lsat 3", "Did you mean --keep-last?"),
        ("prune x --keep_last=3", "Did you mean --keep-last?"),
        ("prune x --dry", "Did you mean --dry-run?"),
        ("ls x -json", "Did you mean --json?"),
        ("prune x --keep-last", "--keep-last needs a value"),
        ("prune x --keep-last --dry-run", "--keep-last needs a value"),
        ("prune x --keep-last 3x", 'takes a whole number, not "3x"'),
        ("prune x --keep-last 0", "must be 1 or more"),
        ("prune x --keep-last -1", "must be 1 or more"),
        ("prune x --keep-last=", "--keep-last is empty"),
        ("prune x --keep-last 99999999999999999999", "out of range"),
        ("prune x --keep-last 1 --keep-last 2", "given twice"),
        ("prune x --keep-every soon", "soon"),
        ("prune x --keep-every 0s", "above zero"),
        ("prune x --dry-run=no", "takes no value"),
        ("diff x", "B is missing"),
        ("ls x y", '"y" is one argument too many'),
        ("completion fish", 'must be bash or zsh, not "fish"'),
    ],
)
def test_wrong_usage_names_the_mistake(line, message):
    result = command(*line.split(), status=2)
    assert message in result.stderr
    assert result.stdout == ""


def test_options_repeat_take_either_form_and_go_anywhere(weights):
    shown = report("show", "--only=a", weights, "--only", "c")
    assert sorted(tensor["name"] for tensor in shown["tensors"]) == ["a", "c"]


def test_two_dashes_end_the_options(weights):
    weights.rename(weights.with_name("--help"))
    assert "3 tensors" in command("show", "--", "--help", cwd=weights.parent).stdout


def test_mistyped_path_gets_a_suggestion(weights):
    result = command("show", weights.with_name("wieghts.safetensors"), status=3)
    assert "weights.safetensors" in result.stderr


def test_failures_are_json_too(tmp_path):
    assert "absent" in report("ls", tmp_path / "absent", status=3)["error"]
    assert "RUN is missing" in report("ls", status=2)["error"]


def test_output_that_cannot_be_written_is_a_failure(weights):
    with open("/dev/full", "w") as full:
        result = subprocess.run(["waypost", "show", weights], stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 3
    assert b"Could not write the output" in result.stderr


def test_reader_that_hangs_up_gets_no_complaint(weights):
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run(
        ["waypost", "show", weights], stdout=writing, stderr=subprocess.PIPE, restore_signals=False
    )
    os.close(writing)
    assert result.stderr == b""


def test_control_characters_in_names_are_escaped(tmp_path):
    name = "a\x1b[2J\x9b\x7f\n\u202eé"
    save_file({name: np.ones(1)}, tmp_path / "odd.safetensors")
    assert (
        "a\\x1b[2J\\u009b\\x7f\\n\\u202eé" in command("show", tmp_path / "odd.safetensors").stdout
    )
    assert report("show", tmp_path / "odd.safetensors")["tensors"][0]["name"] == name


def test_bytes_that_are_not_text_are_escaped_in_errors():
    path = b"absent\x1b\xff\xc0\xaf\xed\xa0\x80"
    assert r"absent\x1b\xff\xc0\xaf\xed\xa0\x80" in command("show", path, status=3).stderr
    assert "absent\x1b\\xff" in report("show", path, status=3)["error"]


def test_columns_line_up_with_wide_characters(tmp_path):
    save_file({"重み": np.ones(1), "abcd": np.ones(1)}, tmp_path / "wide.safetensors")
    text = command("show", tmp_path / "wide.safetensors").stdout
    assert "重み  float64" in text
    assert "abcd  float64" in text


def test_colour_shows_only_on_a_terminal_that_wants_it(weights):
    assert "\x1b[32mok" in on_terminal("verify", weights)
    assert "\x1b" not in on_terminal("verify", weights, NO_COLOR="1")
    assert "\x1b" not in on_terminal("verify", weights, TERM="dumb")
    assert "\x1b" not in command("verify", weights).stdout


def test_progress_fits_the_terminal_and_is_erased(tmp_path):
    path = tmp_path / ("long" * 30 + ".safetensors")
    save_file({"a": np.zeros(32 << 20, np.uint8)}, path)
    progress, result = on_terminal("show", "--stats", path, NO_COLOR="1").rsplit("\r\x1b[K", 1)
    frames = progress.replace("\x1b[K", "").split("\r")[1:]
    assert frames
    assert all(re.search(r"safetensors  \[[#-]+\] +\d+% of", frame) for frame in frames)
    assert max(map(len, frames)) < 80
    assert result.startswith(str(path))
    assert command("show", "--stats", path).stderr == ""
    path.unlink()


def test_man_page_renders_cleanly_with_every_option():
    rendered = subprocess.run(
        ["groff", "-man", "-Tascii", "-ww", "-P-cbou"],
        input=command("manual").stdout,
        capture_output=True,
        text=True,
        check=True,
    )
    assert rendered.stderr == ""
    for name in command_names():
        section = re.search(rf"^   {name}\n(.*?)^ {{0,3}}\w", rendered.stdout, re.M | re.S)[1]
        assert f"waypost {name}" in section
        assert all(option in section for option in option_names(name))


def test_reference_lists_the_same_commands_and_options():
    parts = re.split(r"^## waypost (\w+)\n", (DOCS / "command.md").read_text(), flags=re.M)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    assert list(sections) == command_names()
    for name, section in sections.items():
        assert re.findall(r"^\| `(--[a-z-]+)", section, re.M) == option_names(name), name
        assert command(name, "--help").stdout.splitlines()[0].removeprefix("Usage: ") in section


SHELLS = {
    "bash": (["bash", "--norc", "-i"], "source <(waypost completion bash)"),
    "zsh": (["zsh", "-fi"], "autoload compinit; compinit -uD; source <(waypost completion zsh)"),
    "zsh-fpath": (
        ["zsh", "-fi"],
        "mkdir z; waypost completion zsh >z/_waypost; fpath+=($PWD/z); "
        "autoload compinit; compinit -uD",
    ),
}
COMPLETIONS = {
    "ver": "verify",
    "--ver": "--version",
    "prune --dry": "prune --dry-run",
    "prune x --keep-last 3 --js": "prune x --keep-last 3 --json",
    "show wei": "show weights.safetensors",
    "diff x wei": "diff x weights.safetensors",
    "show --step wei": "show --step wei",
    "completion z": "completion zsh",
    "help unp": "help unpin",
    "convert a b --format np": "convert a b --format npz",
    "convert a b --format=np": "convert a b --format=npz",
    "check -- cat wei": "check -- cat weights.safetensors",
}


def read_until(terminal, pattern):
    seen = ""
    while not (found := re.search(pattern, seen)):
        seen += os.read(terminal, 4096).decode(errors="replace")
    return found


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_in_a_real_shell(shell, weights):
    program, setup = SHELLS[shell]
    ours, theirs = pty.openpty()
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm", "HOME": str(weights.parent)}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = subprocess.Popen(
        ["setsid", "--ctty", *program], cwd=weights.parent, env=environment, **streams
    )
    os.close(theirs)
    try:
        # The function shadows the command, and shows the line that completion made.
        os.write(ours, f'{setup}; waypost() {{ echo "GOT""<$*>"; }}; PS1=REA"DY "\n'.encode())
        read_until(ours, "READY ")
        for typed, expected in COMPLETIONS.items():
            os.write(ours, f"waypost {typed}\t\n".encode())
            assert read_until(ours, r"(?s)GOT<(.*?)>.*READY ")[1] == expected
    finally:
        process.kill()
        process.wait()
        os.close(ours)
