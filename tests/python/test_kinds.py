"""Finding the classes that a checkpoint names."""

import argparse
import sys

import pytest

from waypost._kinds import class_name, find_class


class Outer:
    class Inner:
        pass


def test_a_class_is_found_by_its_own_name_or_by_a_pickles():
    assert find_class(class_name(Outer.Inner)) is Outer.Inner
    assert find_class("argparse.Namespace") is argparse.Namespace


@pytest.mark.parametrize("name", ["tabnanny.NannyNag", "tabnanny:NannyNag", "os.getcwd", "", None])
def test_a_name_imports_nothing_and_gives_only_classes(name):
    assert find_class(name) is None
    assert "tabnanny" not in sys.modules
