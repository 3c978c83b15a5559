"""A Waypost loader in the form that ``fit`` takes."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from .._errors import UsageError


class Batches(keras.utils.PyDataset):  # type: ignore[misc]
    """The rest of the current epoch.

    Keras reads ahead, looks at batches to learn their shapes, and on TensorFlow starts iterators
    that it then drops. So an index always gives the same batch however often it is asked for, and
    only the callback moves the position.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__()
        if not hasattr(loader, "batch_index"):
            raise UsageError(
                f"The loader must be a Waypost DataLoader, not a {type(loader).__name__}. For "
                "arrays: waypost.data.DataLoader(list(zip(x, y)), batch_size=32, shuffle=True)."
            )
        self._loader = loader
        self._lock = threading.Lock()
        self.fitting = False
        self._anchor()

    def _anchor(self) -> None:
        self.epoch_length: int = len(self._loader)
        self.first: int = self._loader.batch_index
        """The place in its epoch of the batch at index 0."""
        self._trained = self._next = self.first
        self._states = {self.first: self._loader.state_dict()}
        self._iterator: Iterator[Any] | None = None

    @property
    def num_batches(self) -> int:
        # fit takes every epoch's length from its first look, and lets an epoch end early.
        return self.epoch_length - (self.first if self.fitting else 0)

    def __len__(self) -> int:
        return self.num_batches

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            place = min(self.first + index, self.epoch_length - 1)
            batch = next(self._iterator_at(place))
            self._next = place + 1
            self._states[self._next] = self._loader.state_dict()
            return batch

    def _iterator_at(self, place: int) -> Iterator[Any]:
        if place not in self._states:
            raise UsageError(
                "fit asked for batches out of order, and its own shuffling cannot be resumed. "
                "Pass shuffle=False to fit, and shuffle=True to the loader."
            )
        if place != self._next:
            self._loader.load_state_dict(self._states[place])
        if place != self._next or self._iterator is None:
            self._iterator = iter(self._loader)
        self._next = -1  # unknown, if loading fails
        return self._iterator

    def trained(self, count: int) -> None:
        """Notes how many of the epoch's batches are done. After the last, the next epoch begins."""
        with self._lock:
            if count not in self._states:
                raise UsageError("fit is training on other data. Pass it the callback's data.")
            for place in range(self._trained, count):
                del self._states[place]
            self._trained = count
            if count == self.epoch_length:
                next(self._iterator_at(count), None)
                self._anchor()

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            return dict(self._states[self._trained])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._lock:
            self._loader.load_state_dict(state)
            self._anchor()
