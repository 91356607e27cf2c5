"""An hmmkit backend on array-api-strict, which allows nothing outside the Array API standard."""

import array_api_strict
import numpy as np
import scipy.special

import hmmkit as hk


class StrictBackend(hk.Backend):
    name = "strict"
    xp = array_api_strict

    @staticmethod
    def owns(array):
        return type(array).__module__.startswith("array_api_strict")

    def from_numpy(self, array):
        return array_api_strict.asarray(array)

    @staticmethod
    def to_numpy(array):
        return np.from_dlpack(array)

    def gammaln(self, x):
        return self.from_numpy(scipy.special.gammaln(self.to_numpy(x)))
