"""JAX's random keys, and the transformations under which a generator cannot be used."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import find_top_trace

from hmmkit.backend import Array


def key_words(key: Array) -> Array:
    """The 32-bit words of one key, typed or raw. They have values if the key has."""
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not is_typed and (key.dtype != np.uint32 or key.shape[-1:] not in ((2,), (4,))):
        raise TypeError(
            f"rng comes first, but a JAX array of {key.dtype} with shape {key.shape} is not a key. "
            "Make one with jax.random.key(seed)."
        )
    if key.ndim > (0 if is_typed else 1):
        raise TypeError(
            f"rng must be one key, but its shape is {key.shape}. Map over several with jax.vmap."
        )
    with jax.ensure_compile_time_eval():
        return jax.random.key_data(key) if is_typed else key


def repeats_draws() -> bool:
    """Whether Python runs once here for many calls, steps or members of a batch.

    No argument need be traced for that, and asking starts none of JAX's devices.
    """
    trace = find_top_trace(())
    while trace is not None and type(trace).__name__ not in ("DynamicJaxprTrace", "BatchTrace"):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None
