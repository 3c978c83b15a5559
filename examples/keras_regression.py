"""Fits a curve with Keras, on any backend. Kill it at any moment and start it again: it ends with
the same weights, bit for bit.

    KERAS_BACKEND=jax python examples/keras_regression.py runs/keras
"""

import sys

import keras
import numpy as np

from waypost.data import DataLoader
from waypost.keras import Callback

EPOCHS = 10


def main(folder: str) -> None:
    keras.utils.set_random_seed(0)
    points = np.linspace(-3, 3, 512, dtype=np.float32)[:, None]
    loader = DataLoader([(x, np.sin(x)) for x in points], batch_size=64, shuffle=True, seed=0)
    unseen = points[::16] + 0.005

    hidden = [keras.layers.Dense(64, "tanh"), keras.layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input((1,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.02), "mse")
    plateau = keras.callbacks.ReduceLROnPlateau(patience=2)

    with Callback(
        folder, model, loader, callbacks=[plateau], every_steps=20, keep_best="val_loss"
    ) as saver:
        model.fit(
            saver.data,
            shuffle=False,
            initial_epoch=saver.epoch,
            epochs=EPOCHS,
            validation_data=(unseen, np.sin(unseen)),
            callbacks=[plateau, saver],
            verbose=2,
        )


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/keras")
