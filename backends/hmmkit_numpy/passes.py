"""What each call does with one window: the work between the seams."""

from typing import Any, NamedTuple

import numpy as np

from hmmkit.backend import Array
from hmmkit.trellis import Summarize

from .block import Block
from .kernels import layout
from .kernels.compiler import MAX, SCALED
from .memory import recycled
from .moves import BACKWARD
from .track import Track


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

    def follow(self, track: Track, after: Any) -> tuple[Any, Any]:
        """On a track, in place of those three: what is handed back, and what is returned."""
        return None, None


class Filtering(Likelihood):
    def __init__(self, alpha: Array) -> None:
        self.alpha = alpha

    def finish(self, block: Block, steps: slice, shares_last: bool) -> None:
        block.write(block.filter(), 0, self.alpha[steps])

    def follow(self, track: Track, after: None) -> tuple[Any, Any]:
        track.filter(self.alpha[track.steps])
        return None, None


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

    def follow(self, track: Track, after: Array | None) -> tuple[Any, Any]:
        return track.smooth(after, self.gamma[track.steps], self.counted)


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

    def follow(self, track: Track, after: Array | None) -> tuple[Any, Any]:
        if self.summarize is None:
            handed_back, counts = super().follow(track, after)
            return handed_back, Counts._make([*counts, None])
        gamma = recycled(track.trellis.n_states, track.steps.stop - track.steps.start)
        handed_back, counts = track.smooth(after, gamma.T, self.counted)
        return handed_back, Counts._make([*counts, self.summarize(track.steps, gamma)])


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

    def follow(self, track: Track, after: int | None) -> tuple[Any, Any]:
        return track.decode(after, self.path[track.steps]), None


class Sampling(Decoding):
    arithmetic = SCALED

    def __init__(self, uniforms: Array) -> None:
        super().__init__(len(uniforms))
        self.uniforms = uniforms

    def look_back(self, block: Block, after: int | None) -> None:
        self.uniforms.take(block.steps, out=block.shifts, mode="clip")
        block.decode(after)

    def follow(self, track: Track, after: int | None) -> tuple[Any, Any]:
        return track.decode(after, self.path[track.steps], self.uniforms[track.steps]), None
