"""Minimising a function of parameters, the same way for every backend."""
