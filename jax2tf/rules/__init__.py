from jax2tf.rules import linalg  # noqa: F401
