"""What `make install` puts in place serves a project outside the tree."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("WAYPOST_BUILD", ROOT / "build"))
HEADERS = sorted(header.name for header in (ROOT / "include").glob("*.h"))
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def libraries(prefix):
    return next(prefix.rglob("libwaypost.a")).parent


@pytest.fixture
def project(tmp_path):
    shutil.copy(ROOT / "examples" / "charlm.c", tmp_path)
    return tmp_path


def assert_trains(program, kind, prefix, libraries):
    assert ("libwaypost.so.0" in run("readelf", "--dynamic", program)) == (kind == "shared")
    folder = program.parent / "run"
    run(program, folder, "3", ROOT / "LICENSE", env={"LD_LIBRARY_PATH": str(libraries)})
    assert [path.name for path in folder.glob("0*")] == ["000001-step-3"]
    run(prefix / "bin" / "waypost", "verify", folder)


@pytest.mark.parametrize("kind", ["shared", "static"])
def test_the_example_builds_with_pkg_config(kind, prefix, libraries, project):
    env = {**os.environ, "PKG_CONFIG_PATH": str(libraries / "pkgconfig")}
    static = ["--static"] if kind == "static" else []
    flags = run("pkg-config", "--cflags", "--libs", *static, "waypost", env=env)
    if static:
        flags = flags.replace("-lwaypost", "-l:libwaypost.a")
    run("cc", "-std=c11", *STRICT, "charlm.c", "-o", "charlm", *flags.split(), "-lm", cwd=project)
    assert_trains(project / "charlm", kind, prefix, libraries)


@pytest.mark.parametrize(
    ("kind", "components", "target"),
    [("shared", "", "waypost::waypost"), ("static", "COMPONENTS static", "waypost::static")],
)
def test_the_example_builds_with_cmake(kind, components, target, prefix, libraries, project):
    (project / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\n"
        "project(outside C)\n"
        f"find_package(waypost 0.1 REQUIRED {components})\n"
        "add_executable(charlm charlm.c)\n"
        f"target_link_libraries(charlm PRIVATE {target} m)\n"
    )
    run("cmake", "-G", "Ninja", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=project)
    run("cmake", "--build", "build", cwd=project)
    assert_trains(project / "build" / "charlm", kind, prefix, libraries)


@pytest.mark.parametrize("header", HEADERS)
@pytest.mark.parametrize(("language", "standard"), [("c", "c11"), ("c++", "c++11")])
def test_a_public_header_stands_alone(header, language, standard, prefix, libraries, tmp_path):
    source = f"#include <{header}>\n#include <{header}>\nint main(void) {{ return !wp_version(); }}"
    compiler = ["cc", "-x", language, f"-std={standard}", *STRICT, f"-I{prefix}/include"]
    run(*compiler, "-", f"-L{libraries}", "-lwaypost", input=source, cwd=tmp_path)
    run(tmp_path / "a.out", env={"LD_LIBRARY_PATH": str(libraries)})


def test_the_shared_library_exports_what_the_headers_declare(prefix, libraries):
    headers = "".join((prefix / "include" / header).read_text() for header in HEADERS)
    declared = set(re.findall(r"^WP_API [^(;]*\b(wp_\w+)\(", headers, re.MULTILINE))
    symbols = run("nm", "--dynamic", "--defined-only", libraries / "libwaypost.so")
    assert {line.split()[-1] for line in symbols.splitlines()} == declared


@pytest.mark.parametrize(
    ("path", "arguments"),
    [
        ("man/man1/waypost.1", ["manual"]),
        ("bash-completion/completions/waypost", ["completion", "bash"]),
        ("zsh/site-functions/_waypost", ["completion", "zsh"]),
    ],
)
def test_the_manual_and_completions_are_the_commands_own(path, arguments, prefix):
    installed = (prefix / "share" / path).read_text()
    assert "verify" in installed
    assert installed == run(prefix / "bin" / "waypost", *arguments)
