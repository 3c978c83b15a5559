"""Runs the real `waypost` binary, through pipes or on a terminal."""

import json
import os
import pty
import re
import subprocess
import termios


def command(*words, status=0, **options):
    result = subprocess.run(
        ["waypost", *(os.fspath(w) if not isinstance(w, int) else str(w) for w in words)],
        capture_output=True,
        text=True,
        **options,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def report(name, *words, status=0, **options):
    """The command's --json output, read strictly."""
    printed = command(name, "--json", *words, status=status, **options).stdout
    assert printed.isascii()
    return json.loads(printed, parse_constant=refuse_constant)


def on_terminal(*words, **variables):
    """All that the command writes to a terminal of 80 columns."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **variables}
    with subprocess.Popen(["waypost", *words], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        written = b""
        try:
            while piece := os.read(ours, 65536):
                written += piece
        except OSError:  # how Linux tells that the other end has closed
            pass
    os.close(ours)
    return written.decode()


def command_names():
    listing = command("--help").stdout.split("Commands:\n")[1].split("\n\n")[0]
    return [line.split()[0] for line in listing.splitlines()]


def option_names(name):
    return re.findall(r"^  (--[a-z-]+)", command(name, "--help").stdout, re.MULTILINE)


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
