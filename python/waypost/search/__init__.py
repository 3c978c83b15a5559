"""Finds what training changed outside any ``state_dict``, and brings it back.

A run takes stock of its objects before it restores anything, so the stock is what the script
makes. Each save records the difference from it, and so holds the changes of earlier lifetimes too.
"""

from .. import _native

ATTRIBUTES_KEY = _native.ATTRIBUTES_KEY
"""The entry of a checkpoint with a record for each entry of the state that needs one."""
