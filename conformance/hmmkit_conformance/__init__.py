"""The checks that any backend must pass."""
