"""NumPy arrays, scalars and dtypes."""

import sys
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from . import _native
from ._encode import Encoder
from ._kinds import Arrays, Framework, Kind, Later, Memory, Role
from ._nodes import FRESH, PLAIN, Node, Shape, Stored, Tagged, View, untag

if TYPE_CHECKING:
    from ._restore import Restorer


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Waypost's name for a dtype that it decodes, and otherwise one that NumPy reads back."""
    if _native.is_dtype(dtype.name) or dtype.type.__module__ == "ml_dtypes":
        return dtype.name
    return dtype.str.lstrip("<|")


def dtype_from_name(name: str) -> np.dtype[Any] | None:
    scalar = None
    if name not in np.sctypeDict:
        import ml_dtypes  # slow to import, and most programs never need it

        scalar = getattr(ml_dtypes, name, None)
    try:
        dtype: np.dtype[Any] = np.dtype(scalar if isinstance(scalar, type) else name)
    except (TypeError, ValueError, SyntaxError):
        return None
    return None if dtype.hasobject or dtype.subdtype else dtype


def _is_swapped(dtype: np.dtype[Any]) -> bool:
    return not dtype.isnative and _native.is_dtype(dtype.name)


def view_of(array: NDArray[Any], flags: int = 0, placement: int = 0) -> View:
    """An array of a dtype that Waypost does not decode must be contiguous."""
    return View(array, dtype_name(array.dtype), array.shape, None, flags, placement)


def _encode_array(array: NDArray[Any], walk: Encoder) -> Node:
    dtype = array.dtype
    if dtype.hasobject or hasattr(array, "mask"):
        walk.refuse("it is a masked array or an array of objects", "Store plain arrays or a list.")
    detail = dtype_to_descr(dtype) if dtype.names or _is_swapped(dtype) else None
    if _is_swapped(dtype):
        array = array.astype(dtype.newbyteorder())
    elif not is_decoded(dtype):
        array = np.asarray(array, order="C")
    return Tagged("numpy", view_of(array, 0, walk.placement), detail)


@cache
def is_decoded(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and _native.is_dtype(dtype.name)


def allocate(stored: Stored) -> tuple[NDArray[Any], View]:
    """Memory for a stored tensor. One that NumPy has no dtype for comes as its bytes."""
    dtype = dtype_from_name(stored.dtype)
    if dtype is None or dtype.itemsize * np.prod(stored.shape, dtype=object) != stored.nbytes:
        if stored.dtype == "complex32":
            array = np.empty(stored.shape, [("real", np.float16), ("imag", np.float16)])
        else:
            array = np.empty(stored.nbytes, np.uint8)
    elif stored.order:
        shape = [stored.shape[axis] for axis in stored.order]
        array = np.empty(shape, dtype).transpose(np.argsort(stored.order))
    else:
        array = np.empty(stored.shape, dtype)
    return array, View(array, stored.dtype, stored.shape, None, FRESH)


def read_once(stored: Stored, plan: "Restorer") -> Later:
    """An array of the caller's own, given once, so that it is freed as soon as it is copied."""
    array, view = allocate(stored)
    plan.reads.append((stored.index, view))
    return [array].pop


def build(saved: Tagged, plan: "Restorer") -> Later:
    stored = saved.value
    if type(stored) is not Stored:
        return plan.build(stored)
    if ("numpy", stored.stored_as) not in plan.made:
        array, view = allocate(stored)
        plan.reads.append((stored.index, view))
        plan.made["numpy", stored.stored_as] = lambda: array
    made = plan.made["numpy", stored.stored_as]
    if saved.tag != "numpy" or saved.detail is None:
        return made
    dtype = descr_to_dtype(saved.detail)
    return lambda: made().view(dtype) if dtype.names else made().astype(dtype)


def _restore_array(live: NDArray[Any], saved: Node, plan: "Restorer") -> Later:
    stored = untag(saved)
    if type(stored) is not Stored:
        return plan.instead_of_tensor(saved)
    fits = plan.fits(stored, dtype_name(live.dtype), live.shape)
    # Training replaced this array by JAX's, so others that began as the same one now differ.
    if type(saved) is Tagged and saved.tag == "jax" and "jax" in sys.modules:
        return plan.build(saved)
    if not (fits and plan.in_place and live.flags.writeable):
        return build(saved if type(saved) is Tagged else Tagged("numpy", stored), plan)
    if is_decoded(live.dtype):
        plan.reads.append((stored.index, view_of(live)))
        plan.filled.setdefault(("numpy", stored.stored_as), live)
        return lambda: live
    made = build(Tagged("numpy", stored), plan)

    def copy() -> NDArray[Any]:
        live[...] = made().view(live.dtype) if live.dtype.names else made()
        return live

    return copy


def block_of(array: NDArray[Any]) -> NDArray[Any]:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _memory(array: NDArray[Any]) -> Memory:
    layout = (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype.str)
    return Memory(block_of(array), layout, array.nbytes * array.flags.c_contiguous)


def _part(whole: NDArray[Any], offset: int, shape: Shape, strides: Shape, dtype: str) -> Any:
    return np.ndarray(shape, dtype_from_name(dtype), whole, offset, strides)


def _labels(array: NDArray[Any]) -> list[object] | None:
    """What an array of objects holds. Any but a plain one may change unseen, and equals nothing."""
    if array.dtype != object:
        return None
    return [each if type(each) in PLAIN else object() for each in array.flat]


def _is_fixed(array: NDArray[Any]) -> bool:
    return array.dtype == object or (isinstance(array, np.memmap) and array.mode == "r")


_ARRAYS = Arrays(_memory, _part, _labels, _is_fixed)


def _encode_scalar(scalar: np.generic, walk: Encoder) -> Node:
    if scalar.dtype.names:
        walk.refuse("it is a single record", "Store an array of one.")
    data = scalar.tobytes() if scalar.dtype.itemsize else b""
    return Tagged("numpy.scalar", data, dtype_name(scalar.dtype))


def _build_scalar(saved: Tagged, plan: "Restorer") -> Later:
    dtype = dtype_from_name(saved.detail)
    if dtype is None:
        return lambda: saved.value
    return lambda: np.frombuffer(saved.value, dtype)[0] if dtype.itemsize else dtype.type("")


def _encode_dtype(dtype: np.dtype[Any], walk: Encoder) -> Node:
    if dtype.hasobject or dtype.names:
        walk.refuse("it is the dtype of objects or records")
    return Tagged("numpy.dtype", dtype.str if _is_swapped(dtype) else dtype_name(dtype))


def kind_of(cls: type) -> Kind | None:
    if issubclass(cls, np.ndarray):
        return Kind(_encode_array, _restore_array, Role.DATA, arrays=_ARRAYS)
    if issubclass(cls, np.generic):
        return Kind(_encode_scalar)
    return Kind(_encode_dtype) if issubclass(cls, np.dtype) else None


FRAMEWORK = Framework(
    kind_of,
    {
        "numpy": build,
        "numpy.scalar": _build_scalar,
        "numpy.dtype": lambda saved, plan: lambda: dtype_from_name(saved.value),
    },
)
