from jax2tf.frontend.overflow import check_range

__all__ = ["check_range"]
