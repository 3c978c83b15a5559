"""Fits a curve with Keras, on any backend. Kill it at any moment and start it again: it ends with
the same weights, bit for bit.

    KERAS_BACKEND=jax python examples/keras_regression.py runs/keras
"""

import sys

import keras
import numpy as np

from waypost.keras import Callback

EPOCHS = 10


def main(folder: str) -> None:
    keras.utils.set_random_seed(0)
    points = np.linspace(-3, 3, 512, dtype=np.float32)[:, None]
    unseen = points[::16] + 0.005

    hidden = [keras.layers.Dense(64, "tanh"), keras.layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input((1,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.02), "mse")
    plateau = keras.callbacks.ReduceLROnPlateau(patience=2)

    saver = Callback(folder, model, every_steps=20, keep_best="val_loss")
    model.fit(
        points,
        np.sin(points),
        batch_size=64,
        epochs=EPOCHS,
        validation_data=(unseen, np.sin(unseen)),
        callbacks=[plateau, saver],
        verbose=2,
    )


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/keras")
