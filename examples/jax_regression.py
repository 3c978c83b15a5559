"""Fits a curve with JAX and optax. Kill it at any moment and start it again: it ends with the same
weights, bit for bit.

    python examples/jax_regression.py runs/jax
"""

import sys
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import waypost
from waypost.data import DataLoader

EPOCHS = 20
optimizer = optax.adam(0.02)


def loss_of(params: Any, key: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    hidden = jnp.tanh(x @ params["inner"])
    hidden *= jax.random.bernoulli(key, 0.9, hidden.shape) / 0.9
    return jnp.mean((hidden @ params["outer"] - y) ** 2)


@partial(jax.jit, donate_argnums=0)
def step(train: Any, x: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
    key, dropout = jax.random.split(train["key"])
    loss, grads = jax.value_and_grad(loss_of)(train["params"], dropout, x, y)
    updates, moments = optimizer.update(grads, train["moments"])
    return dict(
        params=optax.apply_updates(train["params"], updates), moments=moments, key=key
    ), loss


def main(folder: str) -> None:
    points = np.linspace(-3, 3, 512, dtype=np.float32)[:, None]
    loader = DataLoader([(x, np.sin(x)) for x in points], batch_size=64, shuffle=True, seed=0)
    key, first = jax.random.split(jax.random.key(0))
    params = dict(inner=jax.random.normal(first, (1, 64)), outer=jnp.zeros((64, 1)))
    # A resume replaces the arrays in this dict, so the loop reads and writes them there.
    state = dict(train=dict(params=params, moments=optimizer.init(params), key=key), data=loader)

    with waypost.Run(folder, state, every_steps=40, keep_last=2) as run:
        for _ in loader.epochs(EPOCHS):
            for x, y in loader:
                state["train"], loss = step(state["train"], x, y)
                run.advance(loss=loss)
    print(f"done after {run.step} steps")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/jax")
