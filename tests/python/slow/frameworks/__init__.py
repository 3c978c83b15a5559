"""JAX, Keras and TensorFlow, each kept out of the pytest process."""
