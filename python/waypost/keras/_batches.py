"""A Waypost loader in the form that ``fit`` takes."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from .._errors import UsageError


def is_loader(data: Any) -> bool:
    return hasattr(data, "batch_index")


class Batches(keras.utils.PyDataset):  # type: ignore[misc]
    """The rest of the current epoch.

    Keras reads ahead, looks at batches to learn their shapes, and on TensorFlow starts iterators
    that it then drops. So an index always gives the same batch however often it is asked for, and
    only the callback moves the position.
    """

    def __init__(self) -> None:
        super().__init__()
        self.loader: Any = None
        self.fitting = False
        self.first = 0
        """The place in its epoch of the batch at index 0."""
        self._lock = threading.Lock()
        self._steps: int | None = None
        self._trained = 0
        self._states: dict[int, Mapping[str, Any]] = {0: {}}

    def attach(self, loader: Any) -> None:
        """The loader goes to the position that was restored before it was known, if any."""
        if not is_loader(loader):
            raise UsageError(
                f"The loader must be a Waypost DataLoader, not a {type(loader).__name__}. "
                "Arrays need none: pass them to fit."
            )
        if position := self.state_dict():
            loader.load_state_dict(position)
        self.loader = loader
        self._anchor(loader.batch_index)

    def cut_epochs(self, steps: int, done: int) -> None:
        """Epochs of so many batches, which run on from one pass over the loader into the next."""
        self._steps = steps
        self._anchor(min(done, steps - 1))

    def _anchor(self, first: int) -> None:
        self.epoch_length: int = self._steps or len(self.loader)
        self.first = self._trained = self._next = first
        self._states = {first: self.loader.state_dict()}
        self._iterator: Iterator[Any] | None = None

    def __len__(self) -> int:
        # fit takes every epoch's length from its first look, and lets an epoch end early.
        return self.epoch_length - (self.first if self.fitting else 0)

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            place = min(self.first + index, self.epoch_length - 1)
            batch = next(self._iterator_at(place), None)
            if batch is None:
                self._iterator = iter(self.loader)
                batch = next(self._iterator)
            self._next = place + 1
            self._states[self._next] = self.loader.state_dict()
            return batch

    def _iterator_at(self, place: int) -> Iterator[Any]:
        if place not in self._states:
            raise UsageError(
                f"Keras asked for batch {place} out of order, which cannot be resumed."
            )
        if place != self._next:
            self.loader.load_state_dict(self._states[place])
        if place != self._next or self._iterator is None:
            self._iterator = iter(self.loader)
        self._next = -1  # unknown, if loading fails
        return self._iterator

    def has_served(self, count: int) -> bool:
        with self._lock:
            return count in self._states

    def trained(self, count: int) -> None:
        """Notes how many of the epoch's batches are done. After the last, the next epoch begins."""
        with self._lock:
            for place in range(self._trained, count):
                del self._states[place]
            self._trained = count
            if count == self.epoch_length:
                rest = self._iterator_at(count)
                if self.loader.batch_index == len(self.loader):
                    next(rest, None)
                self._anchor(0)

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            return dict(self._states[self._trained])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._states[self._trained] = state
        if self.loader is not None:
            self.attach(self.loader)
