"""What each call does with one block: the work between the seams."""

from typing import Any, NamedTuple

import numpy as np

from hmmkit.backend import Array
from hmmkit.trellis import Summarize

from .block import Block
from .kernels import layout
from .kernels.compiler import MAX, SCALED
from .moves import BACKWARD


class Likelihood:
    """The forward sweep alone, which every other pass starts with."""

    arithmetic = SCALED
    looks_ahead = sweeps_back = False

    def look_back(self, block: Block, after: Any) -> None:
        """Bring in what later steps say: `after` is from the next window, or None."""

    def handed_back(self, block: Block, slot: int) -> Any:
        """What the window that ends at `slot` needs as its `after`."""

    def finish(self, block: Block, steps: slice, shares_last: bool) -> Any:
        """Write out the results for `steps`, and return anything else that is wanted."""


class Filtering(Likelihood):
    def __init__(self, alpha: Array) -> None:
        self.alpha = alpha

    def finish(self, block: Block, steps: slice, shares_last: bool) -> None:
        block.write(block.filter(), 0, self.alpha[steps])


class Smoothing(Likelihood):
    looks_ahead = sweeps_back = True
    counted = False

    def __init__(self, gamma: Array) -> None:
        self.gamma = gamma

    def look_back(self, block: Block, after: Array | None) -> None:
        block.sweep(BACKWARD, after)

    def handed_back(self, block: Block, slot: int) -> Array:
        return block.message(BACKWARD, slot)

    def finish(self, block: Block, steps: slice, shares_last: bool) -> Any:
        heavy = block.smooth(self.counted)
        if self.gamma is not None:
            block.write(block.backward, block.width, self.gamma[steps])
        return heavy


class Counts(NamedTuple):
    firsts: Array  # see `Block.count`
    moves: Any
    trans_gradient: Array
    statistics: Any


class Counting(Smoothing):
    """Smoothing with expected counts, where gamma is kept or else summarised while in cache."""

    counted = True

    def __init__(self, gamma: Array | None, summarize: Summarize | None) -> None:
        self.gamma, self.summarize = gamma, summarize

    def finish(self, block: Block, steps: slice, shares_last: bool) -> Counts:
        heavy = super().finish(block, steps, shares_last)
        firsts, moves, gradient = block.count(heavy, steps)
        if self.summarize is None:
            return Counts(firsts, moves, gradient, None)
        gamma = block.backward[:, block.width : block.width + block.n_slots]
        if shares_last:
            gamma[:, -1] = 0
        return Counts(firsts, moves, gradient, self.summarize(block.steps, gamma))


class Decoding(Likelihood):
    arithmetic = MAX
    looks_ahead = True

    def __init__(self, n_steps: int) -> None:
        self.path = np.empty(n_steps, dtype=np.int64)

    def look_back(self, block: Block, after: int | None) -> None:
        block.decode(after)

    def handed_back(self, block: Block, slot: int) -> int:
        return int(block.spare[slot])

    def finish(self, block: Block, steps: slice, shares_last: bool) -> None:
        layout.write_path(block.spare, block.length, block.width, self.path[steps])


class Sampling(Decoding):
    arithmetic = SCALED

    def __init__(self, uniforms: Array) -> None:
        super().__init__(len(uniforms))
        self.uniforms = uniforms

    def look_back(self, block: Block, after: int | None) -> None:
        self.uniforms.take(block.steps, out=block.shifts, mode="clip")
        block.decode(after)
