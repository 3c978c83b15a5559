"""The declared, enforced and tested floors are the same, and older releases are refused."""

import re
import tomllib

import pytest

from conftest import ROOT
from exactness import run_script
from waypost._versions import FLOORS, release


def test_each_declared_floor_is_enforced_and_is_what_the_slow_tests_install():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = dict(re.findall(r"'(\w+)>=([\d.]+)'", str(project | {"requires-python": ""})))
    assert declared.items() <= FLOORS.items()
    pins = "".join(path.read_text() for path in ROOT.glob("requirements/oldest-*.txt"))
    pins = pins.replace("-cpu", "").replace("-", "_")
    for name, floor in FLOORS.items():
        assert re.search(rf"^{name}=={re.escape(floor)}(\.0)?$", pins, re.MULTILINE), name


def test_a_nightly_or_a_vendors_build_counts_as_its_release():
    assert release("2.4.0a0+f70bd71.nv24.06") == release("2.4.0.dev20240601") == (2, 4, 0)
    assert release("2.10.0+cpu") > release("2.4")


@pytest.mark.parametrize(
    ("name", "old", "use"),
    [
        ("keras", "2.15.0", "import waypost.keras"),
        ("jax", "0.9.2", "waypost.Run(sys.argv[1], {'a': Thing()})"),
        ("tensorflow", "2.15.1", "waypost.Run(sys.argv[1], {'a': [Thing()]})"),
        ("transformers", "4.57.1", "import waypost.transformers"),
    ],
)
def test_an_older_release_is_refused_by_name_once_it_is_used(name, old, use, tmp_path):
    script = f"""
        library = sys.modules["{name}"] = type(sys)("{name}")
        library.__version__ = "{old}"
        Thing = type("Thing", (), {{"__module__": "{name}.things"}})
        waypost.Run(sys.argv[1] + "-plain", {{"a": np.ones(2)}}).close()
        print("unharmed")
        {use}
    """
    result = run_script(script, tmp_path / "run")
    assert result.stdout == "unharmed\n"
    assert f"UnsupportedError: {name} {old} is too old" in result.stderr
    assert f"pip install '{name}>={FLOORS[name]}'" in result.stderr
