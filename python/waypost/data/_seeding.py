"""Lends the global generators to a dataset, seeded for one sample at a time."""

import ctypes
import functools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .. import _native
from .._errors import UsageError
from .._versions import release

# For random, NumPy, torch and sample_seed(). They differ because all three libraries use the
# Mersenne Twister, and would draw related numbers from one seed.
Seeds = tuple[int, int, int, int]

# What a seed is for. These numbers are part of every run's results and must never change.
SAMPLE, COLLATE, SAMPLER, SAMPLER_OWN, OPEN, WORKER, OTHER_LOADER = range(7)
_PURPOSES = 8

_current: int | None = None

# NumPy's type stubs lack or loosen several of the functions on its global generator.
_numpy: Any = np.random
if release(np.__version__) >= (1, 24):
    _get_bits, _set_bits = _numpy.get_bit_generator, _numpy.set_bit_generator
else:  # NumPy 1.23 has no public names for these
    _get_bits, _set_bits = lambda: _numpy.mtrand._rand._bit_generator, _numpy.mtrand._rand.__init__


def sample_seed() -> int:
    """A 32-bit seed for the sample being loaded, for a generator of the dataset's own.

    It differs from sample to sample and from epoch to epoch, and is the same after a resume.
    Inside ``__getitems__`` and ``collate_fn`` there is one for the whole batch.
    """
    if _current is None:
        raise UsageError(
            "sample_seed() works only while a Waypost DataLoader is loading a sample. "
            "Call it in the dataset's __getitem__ or __iter__, or in collate_fn."
        )
    return _current


def seeds_for(
    seed: int, epoch: int, positions: Iterable[int], purpose: int, lane: int = 0
) -> list[Seeds]:
    """Seeds for each position. Lanes tell apart streams that count their positions separately."""
    return _native.order_seeds(seed, epoch, positions, lane * _PURPOSES + purpose)


def reseed(seeds: Seeds) -> None:
    global _current
    for_random, for_numpy, for_torch, _current = seeds
    random.seed(for_random)
    np.random.seed(for_numpy)
    if torch := sys.modules.get("torch"):
        # torch.manual_seed also visits every kind of device, and is a hundred times slower.
        torch.default_generator.manual_seed(for_torch)


def take_generators() -> None:
    """Gives NumPy the kind of generator that a new process has, whatever kind training chose."""
    _set_bits(np.random.MT19937(0))


@functools.lru_cache(maxsize=1)
def _twister_memory(bits: Any) -> memoryview | None:
    """The state of an MT19937 where it lies, or None if that is not laid out as expected."""
    if type(bits) is not np.random.MT19937:
        return None
    state = bits.state["state"]
    expected = state["key"].tobytes() + bytes(ctypes.c_int(state["pos"]))
    memory = (ctypes.c_char * len(expected)).from_address(bits.ctypes.state_address)
    return memoryview(memory).cast("B") if memory.raw == expected else None


def _set_numpy_aside() -> Callable[[], None]:
    """Returns the function that puts NumPy's global generator back as it is now."""
    bits = _get_bits()
    memory = _twister_memory(bits)
    if memory is None:
        state = _numpy.get_state(legacy=False)
        take_generators()

        def swap_back() -> None:
            _set_bits(bits)
            _numpy.set_state(state)

        return swap_back

    # get_state and set_state convert each of 624 words, which costs more than seeding a dozen
    # samples. Copying the memory misses only the second normal of a pair, which NumPy holds back
    # for the next call: a draw that leaves the memory as it was must have been that one.
    saved = memory.tobytes()
    normal = _numpy.standard_normal()
    held_back = memory.tobytes() == saved

    def copy_back() -> None:
        _set_bits(bits)  # forgets a normal that the dataset left behind
        memory[:] = saved
        if held_back:
            words = memory.cast("I").tolist()
            _numpy.set_state(("MT19937", words[:-1], words[-1], 1, normal))

    return copy_back


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Puts the global generators back afterwards, so that training cannot tell they were used."""
    global _current
    torch = sys.modules.get("torch")
    current = _current
    of_random = random.getstate()
    of_torch = torch.default_generator.get_state() if torch else None
    put_numpy_back = _set_numpy_aside()
    try:
        yield
    finally:
        _current = current
        random.setstate(of_random)
        put_numpy_back()
        if torch:
            torch.default_generator.set_state(of_torch)
