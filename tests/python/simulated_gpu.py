"""CUDA devices played by the CPU, whose work completes as late as CUDA's rules allow.

A tensor is on a device if its storage is noted here. Copies to or from pinned memory, and in-place
arithmetic, wait in their stream's queue until something waits for them. So a missing wait gives
wrong bytes every time. Any other operation first finishes the current stream, and runs at once.
"""

import contextlib
import types
from collections import Counter, deque

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from waypost.torch import _fingerprint, _streams

LATE = (torch.Tensor.add_, torch.Tensor.mul_, torch.Tensor.zero_)
# These read no values, and so wait for nothing.
ASKING = {"__get__", "__set__", "__hash__", "detach", "narrow", "view", "permute", "data_ptr"}
ASKING |= {"untyped_storage", "stride", "storage_offset", "dim", "numel", "size", "element_size"}
raw = torch._C.DisableTorchFunction


def forget_devices():
    _streams.side_stream.cache_clear()
    _fingerprint._keys.cache_clear()


class Stream:
    def __init__(self, gpus, index):
        self.gpus, self.index, self.queue, self.completed = gpus, index, deque(), 0

    def mark(self):
        """Gives what completes all that is queued by now."""
        goal = self.completed + len(self.queue)

        def complete():
            with raw(), torch.no_grad():
                while self.completed < goal:
                    self.completed += 1
                    self.queue.popleft()()

        return complete

    def synchronize(self):
        if self.gpus.honours("Stream.synchronize"):
            self.mark()()

    def wait_stream(self, other):
        if self.gpus.honours("Stream.wait_stream"):
            self.queue.append(other.mark())


class Event:
    def __init__(self, gpus):
        self.gpus, self.complete = gpus, lambda: None

    def record(self, stream):
        self.complete = stream.mark()

    def synchronize(self):
        if self.gpus.honours("Event.synchronize"):
            self.complete()


class Gpus(TorchFunctionMode):
    """Use it in a ``with``. Waits of the kind that ``dropped`` names return at once."""

    def __init__(self, count=1, current=0, dropped=None):
        super().__init__()
        self.count, self.current, self.dropped = count, current, dropped
        self.generators = tuple(Generator() for _ in range(count))
        self.streams = [Stream(self, index) for index in range(count)]
        self.all_streams = list(self.streams)
        self.storages, self.pinned = {}, {}
        self.copies_under_way = 0
        self.moved = Counter()
        """Bytes by direction, "out" or "in", and by whether the host's memory was pinned."""

    def honours(self, wait):
        return wait != self.dropped

    def _index(self, device):
        index = device if isinstance(device, int) else torch.device(device or "cuda").index
        return self.current if index is None else index

    def _new_stream(self, device=None):
        self.all_streams.append(Stream(self, self._index(device)))
        return self.all_streams[-1]

    @contextlib.contextmanager
    def _use(self, stream):
        before, self.streams[stream.index] = self.streams[stream.index], stream
        try:
            yield
        finally:
            self.streams[stream.index] = before

    def _register(self, address, size, flags):
        self.pinned[address] = range(address, address + size)
        return 0

    def __enter__(self):
        runtime = types.SimpleNamespace(
            cudaHostRegister=self._register, cudaHostUnregister=self.pinned.pop
        )
        played = {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "is_current_stream_capturing": lambda: False,
            "init": lambda: None,
            "_sleep": lambda cycles: None,
            "device_count": lambda: self.count,
            "current_device": lambda: self.current,
            "default_generators": self.generators,
            "get_rng_state": lambda device: self.generators[self._index(device)].get_state(),
            "set_rng_state": lambda state, at: self.generators[self._index(at)].set_state(state),
            "current_stream": lambda device=None: self.streams[self._index(device)],
            "Stream": self._new_stream,
            "Event": lambda: Event(self),
            "stream": self._use,
            "cudart": lambda: runtime,
        }
        self.real = {name: getattr(torch.cuda, name) for name in played}
        vars(torch.cuda).update(played)
        forget_devices()
        return super().__enter__()

    def __exit__(self, *details):
        vars(torch.cuda).update(self.real)
        forget_devices()
        super().__exit__(*details)

    def _where(self, tensor):
        if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
            return None
        with raw():
            return self.storages.get(tensor.untyped_storage()._cdata, (None, None))[0]

    def _put(self, result, index):
        for tensor in tree_leaves(result) if index is not None else ():
            if isinstance(tensor, torch.Tensor):
                with raw():
                    storage = tensor.untyped_storage()
                self.storages.setdefault(storage._cdata, (index, storage))
        return result

    def _copy(self, target, source, non_blocking=False):
        leaves = self._where(target) is None
        host, stream = (
            (target, source)[not leaves],
            self.streams[self._where((target, source)[leaves])],
        )
        address, crosses = host.data_ptr(), self._where(host) is None

        def is_pinned():
            return any(address in span for span in self.pinned.values())

        late = not crosses or (non_blocking and is_pinned())
        self.moved["out" if leaves else "in", is_pinned()] += host.nbytes * crosses
        into, values = target.data, source.data

        def copy():
            self.copies_under_way -= 1
            if not (late and crosses) or is_pinned():  # else that memory may have been freed
                into.copy_(values)

        self.copies_under_way += 1
        stream.queue.append(copy)
        if not late:
            stream.mark()()
        return target

    def __torch_function__(self, function, kinds, arguments=(), named=None):
        named, name = dict(named or {}), function.__name__
        places = [self._where(each) for each in tree_leaves((arguments, named))]
        index = next((place for place in places if place is not None), None)
        if function is torch.Tensor.to and not isinstance(
            arguments[-1], torch.dtype | torch.Tensor
        ):
            named["device"] = named.get("device") or arguments[1]
            arguments = arguments[:1]
            named["copy"] = str(named["device"]) != (
                f"cuda:{index}" if index is not None else "cpu"
            )
        if named.get("device") is not None:
            goal = torch.device(named["device"])
            if index is not None:
                self.streams[index].mark()()
            named["device"] = "cpu" if goal.type == "cuda" else goal
            there = self._index(goal) if goal.type == "cuda" else None
            return self._put(function(*arguments, **named), there)
        if index is None:
            return function(*arguments, **named)
        if name == "__get__":
            facts = {"is_cuda": True, "is_cpu": False, "device": torch.device("cuda", index)}
            if getattr(function.__self__, "__name__", None) in facts:
                return facts[function.__self__.__name__]
        if function is torch.Tensor.copy_:
            return self._copy(*arguments, **named)
        if function in LATE:
            alias = arguments[0].data
            self.streams[index].queue.append(lambda: function(alias, *arguments[1:], **named))
            torch.autograd.graph.increment_version(arguments[0])
            return arguments[0]
        if name not in ASKING and not name.startswith("is_"):
            self.streams[index].mark()()
        if function is torch.Tensor.cpu:
            self.moved["out", False] += arguments[0].nbytes
            return arguments[0].clone()
        return self._put(function(*arguments, **named), index)


class Generator:
    """Like CUDA's, a seed and an offset. With it goes cuDNN's state for an RNN's dropout, which
    ATen draws from the generator at the first use after the generator was set."""

    def __init__(self):
        self.seed, self.offset, self.rnn_state = 7, 0, None

    def get_state(self):
        return torch.tensor([self.seed, self.offset]).view(torch.uint8)

    def set_state(self, state):
        (self.seed, self.offset), self.rnn_state = state.view(torch.int64).tolist(), None

    def draw(self):
        self.offset += 4
        return hash((self.seed, self.offset)) % 1000

    def draw_in_rnn(self):
        self.rnn_state = hash((self.draw() if self.rnn_state is None else self.rnn_state,))
        return self.rnn_state % 1000
