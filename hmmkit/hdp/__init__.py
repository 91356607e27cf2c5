"""The sticky HDP-HMM, which infers how many states the data use."""
