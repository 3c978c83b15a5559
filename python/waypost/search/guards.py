"""Finds what guards a lazy set-up, such as ``if not self.ready: self.log = open(...)``.

A handle cannot be saved, so its set-up must run again after a resume, and the flag that guards it
must not come back. Any other flag must.
"""

import dis
import inspect

from .._attributes import HOOKS


def _sets_up(step: dis.Instruction, handle: str) -> bool:
    if handle == HOOKS:
        return str(step.argval).startswith("register_") and str(step.argval).endswith("_hook")
    return step.opname == "STORE_ATTR" and step.argval == handle


def guards_of(cls: type, handle: str, flags: set[str]) -> set[str]:
    """Of the flags that changed just as the handle came, those that may guard it.

    The class's code tells, if it looks at one of them or at the handle before it sets that up.
    """
    methods = (each for base in cls.__mro__ for each in vars(base).values()) if flags else ()
    for method in methods:
        function, tested = method.fget if isinstance(method, property) else method, None
        if not (inspect.isfunction(function) and inspect.isfunction(inspect.unwrap(function))):
            continue
        for step in dis.get_instructions(inspect.unwrap(function)):
            if tested and _sets_up(step, handle):
                return flags & {tested}
            if step.opname in ("LOAD_ATTR", "LOAD_CONST") and step.argval in (handle, *flags):
                tested = step.argval
    return flags
