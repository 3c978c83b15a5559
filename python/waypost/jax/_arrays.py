"""JAX's arrays, typed keys and ``ShapeDtypeStruct`` templates."""

import contextlib
from functools import cache
from typing import Any, NoReturn

import jax
import numpy as np

from .. import _arrays, _native
from .._encode import Encoder
from .._errors import UsageError
from .._kinds import Later
from .._nodes import DEFERRED, INDIRECT, Node, Shape, Stored, Tagged, View, untag
from .._restore import Restorer

_WEAK = "weak"


class _ShardMover:
    """Copies from an array's shards straight into a box, so the whole is never assembled."""

    def __init__(self, array: Any) -> None:
        self.shape = array.shape
        self.dtype = array.dtype
        self.shards = [shard for shard in array.addressable_shards if shard.replica_id == 0]
        for shard in self.shards:
            if shard.device.platform != "cpu":
                shard.data.copy_to_host_async()

    def fetch(self, start: Shape, shape: Shape, host: memoryview) -> None:
        box = np.frombuffer(host, self.dtype).reshape(shape)
        for shard in self.shards:
            source, target = [], []
            for part, whole, first, size in zip(shard.index, self.shape, start, shape, strict=True):
                begin, end, _ = part.indices(whole)
                low, high = max(begin, first), min(end, first + size)
                if low >= high:
                    break
                source.append(slice(low - begin, high - begin))
                target.append(slice(low - first, high - first))
            else:
                box[tuple(target)] = np.asarray(shard.data)[tuple(source)]

    def settle(self) -> None:
        pass


class _Absent:
    """A template's data. A run may open with one, and only a save finds that it is empty."""

    def __init__(self, name: str) -> None:
        self.name = name

    def fetch(self, start: Shape, shape: Shape, host: memoryview) -> NoReturn:
        raise UsageError(
            f"{self.name} cannot be saved: it is a ShapeDtypeStruct and has no data. "
            "When run.restored is None, put real arrays in the state."
        )

    def settle(self) -> None:
        pass


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _key_facts(key: Any) -> tuple[Any, Any]:
    """Its implementation and the form of its data. Tracing finds them for a template too."""
    found = []

    def look(traced: Any) -> Any:
        found.append(jax.random.key_impl(traced))
        return jax.random.key_data(traced)

    data = jax.eval_shape(look, jax.ShapeDtypeStruct(key.shape, key.dtype))
    return found[0], data


def _view(array: Any, walk: Encoder) -> View:
    name = _arrays.dtype_name(array.dtype)
    if not (array.is_fully_addressable or array.is_fully_replicated):
        walk.refuse(
            "it is sharded over several processes",
            "Gather it with jax.experimental.multihost_utils.process_allgather.",
        )
    on_cpu = all(device.platform == "cpu" for device in array.devices())
    if not _native.is_dtype(name) or not array.is_fully_addressable:
        return _arrays.view_of(np.asarray(array, order="C"), 0, walk.placement)
    if on_cpu and array.is_fully_replicated:
        # While NumPy's view of a buffer lives, JAX neither frees nor donates that buffer: a step
        # that would have reused it writes to a new one. So it may be copied at leisure.
        return _arrays.view_of(np.asarray(array), DEFERRED if walk.overlap else 0, walk.placement)
    return View(_ShardMover(array), name, array.shape, None, INDIRECT, walk.placement)


def encode(array: Any, walk: Encoder) -> Node:
    if array.is_deleted():
        walk.refuse(
            "its buffer was donated or deleted",
            "Put the arrays that the step returns into the state before calling advance or save.",
        )
    if _is_key(array):
        data = _view(jax.random.key_data(array), walk)
        return Tagged("jax.key", data, str(jax.random.key_impl(array)))
    return Tagged("jax", _view(array, walk), _WEAK if array.weak_type else None)


def encode_template(template: Any, walk: Encoder) -> Node:
    impl, data = _key_facts(template) if _is_key(template) else (None, template)
    name = _arrays.dtype_name(data.dtype)
    if not _native.is_dtype(name):
        walk.refuse(f"it is a ShapeDtypeStruct of {name}", "Use a real array in its place.")
    view = View(_Absent(walk.where()), name, data.shape, None, INDIRECT, walk.placement)
    if impl:
        return Tagged("jax.key", view, str(impl))
    return Tagged("jax", view, _WEAK if template.weak_type else None)


def _destination(live: Any) -> tuple[Any, Any]:
    """A sharding to commit to, or a device to rest on while staying free to move."""
    if isinstance(live, jax.ShapeDtypeStruct) or live.committed:
        return live.sharding, None
    devices = live.sharding.device_set
    return (None, next(iter(devices))) if len(devices) == 1 else (live.sharding, None)


def _make(host: Any, weak: bool, impl: Any, sharding: Any, device: Any) -> Any:
    with contextlib.ExitStack() as stack:
        if host.dtype.itemsize >= 8:  # JAX would otherwise narrow it without a word
            stack.enter_context(jax.enable_x64(True))
        if device:
            stack.enter_context(jax.default_device(device))
        if impl:
            host = jax.random.wrap_key_data(host, impl=impl)
        elif weak:
            host = jax.lax.convert_element_type_p.bind(
                jax.device_put(host), new_dtype=host.dtype, weak_type=True, sharding=None
            )
        return jax.device_put(host, sharding)


def _plan(
    saved: Node, plan: Restorer, impl: Any, sharding: Any = None, device: Any = None
) -> Later:
    weak = type(saved) is Tagged and saved.tag == "jax" and saved.detail == _WEAK
    host = _arrays.read_once(untag(saved), plan)
    plan.replaced_arrays += 1
    return cache(lambda: _make(host(), weak, impl, sharding, device))


def build(saved: Tagged, plan: Restorer) -> Later:
    if type(saved.value) is not Stored:
        return plan.build(saved.value)
    return _plan(saved, plan, saved.detail if saved.tag == "jax.key" else None)


def restore(live: Any, saved: Node, plan: Restorer) -> Later:
    stored = untag(saved)
    if type(stored) is not Stored:
        return plan.instead_of_tensor(saved)
    impl, data = _key_facts(live) if _is_key(live) else (None, live)
    if type(saved) is Tagged and saved.tag in ("jax", "jax.key"):
        was = saved.detail if saved.tag == "jax.key" else None
        if was != (str(impl) if impl else None):
            if plan.in_place:
                plan.problem(f"is {_sort(was)} in the checkpoint, but {_sort(impl)} here")
            return plan.build(saved)
    # A weakly typed start, such as jnp.asarray(0.0), takes the dtype of what is added to it.
    dtype = stored.dtype if data.weak_type else _arrays.dtype_name(data.dtype)
    if not plan.fits(stored, dtype, data.shape):
        return plan.build(saved)
    return _plan(saved, plan, impl, *_destination(live))


def _sort(impl: object) -> str:
    return f"a typed {impl} key" if impl else "a plain array"


def restore_ref(live: Any, saved: Node, plan: Restorer) -> Later:
    if not plan.in_place:
        return plan.build(saved)
    replaced = plan.replaced_arrays
    later = restore(live[...], saved, plan)
    plan.replaced_arrays = replaced

    def fill() -> Any:
        live[...] = later()
        return live

    return fill
