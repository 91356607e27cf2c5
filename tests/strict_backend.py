"""A backend on array-api-strict, which fails on anything outside the Array API standard."""

import array_api_strict as xp
import numpy as np
import scipy.special

import hmmkit as hk


class StrictBackend(hk.Backend):
    name = "strict"
    xp = xp

    @staticmethod
    def owns(array):
        return type(array).__module__.startswith("array_api_strict")

    def from_numpy(self, array):
        return xp.asarray(array)

    @staticmethod
    def to_numpy(array):
        return np.from_dlpack(array)

    def gammaln(self, x):
        return xp.asarray(scipy.special.gammaln(self.to_numpy(x)))
