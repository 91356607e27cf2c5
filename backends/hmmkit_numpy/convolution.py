"""Sums over the starts of long stays, in log space, as the starts become known.

The plane of starts and ends is cut into square tiles, whose sides double with the distance from the
diagonal. A tile reads one window of the log-probabilities of lengths. If that window is near a
straight line, taking the line out leaves numbers of one size. Every end in the tile then gets a
fair share of every start, so an FFT gives each sum to full *relative* accuracy, whatever the data.
Tiles with other windows are split, down to `BLOCK` steps, where they are summed term by term.
"""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.fft import irfft, rfft

from hmmkit.backend import Array
from hmmkit.logspace import finite

from .kernels import stay_tiles
from .kernels.stays import BLOCK
from .threads import stop_if_abandoned

MAX_BEND = 6.0  # of a window about its chord; its exponential multiplies the FFT's rounding
FFT_COST = 20  # of a step in a tile, in terms that are summed directly


class Tiles(NamedTuple):
    """Some of one size that end in the same block, nearest first."""

    rows: Array
    offsets: Array  # how many blocks earlier they start
    windows: Array  # (tiles, twice the size)
    spectra: Array  # of the windows less their chords, if the FFT is to be used

    def before(self, block: int) -> "Tiles":
        count = self.offsets.searchsorted(block, "right")
        return Tiles._make(array[:count] for array in self)


def _slopes(windows: Array) -> Array:
    return (windows[..., -1:] - windows[..., :1]) / (windows.shape[-1] - 1)


def _less_chords(windows: Array) -> Array:
    return windows - windows[..., :1] - _slopes(windows) * np.arange(windows.shape[-1])


def _windows(values: Array, size: int, fill: float) -> Array:
    """Window k is for the lengths within `size` of k times `size`."""
    padding = (size, size + -values.shape[-1] % size)
    padded = np.pad(values, ((0, 0), padding), constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, 2 * size, axis=1)[:, ::size]


def _bends(logs: Array, gap: int, tolerance: float) -> Array:
    """Where they fail to be concave, and to be convex, over this distance."""
    failed, middle = np.zeros((2, *logs.shape), bool), logs[:, gap:-gap]
    bends = logs[:, 2 * gap :] + logs[:, : -2 * gap] - 2 * middle
    failed[..., gap:-gap] = ~(np.stack([bends, -bends]) <= tolerance * (1 + abs(middle)))
    return failed


def _smooth_windows(logs: Array, is_best: bool, tolerance: float) -> Iterator[tuple[Array, Array]]:
    """For each size of tile, its windows, and which of them need not be split."""
    failed, gap, size = np.zeros((2, *logs.shape), bool), 1, BLOCK
    while size < logs.shape[1]:
        stop_if_abandoned()
        windows = _windows(logs, size, -inf)
        if is_best:
            while gap < size:
                failed, gap = failed | _bends(logs, gap, tolerance), 2 * gap
            concave, convex = (~_windows(kind, size, True).any(axis=2) for kind in failed)
            yield windows, (concave | convex) & (windows.min(axis=2) > -inf)
        else:
            yield windows, np.ptp(_less_chords(windows), axis=2) <= MAX_BEND
        size *= 2


class Tiling:
    """Of all starts and ends at least two blocks apart, for (rows, lengths) log-probabilities.

    With `is_best`, maxima take the place of sums. Windows must then be concave or convex, to within
    the relative `tolerance`.
    """

    def __init__(self, logs: Array, is_best: bool, tolerance: float) -> None:
        self.n_rows, self.is_best = len(logs), is_best
        self.windows: list[Array] = []
        self.whole: list[
            Array
        ] = []  # by level: the windows whose tiles, and all within, are smooth
        for windows, smooth in _smooth_windows(logs, is_best, tolerance):
            offsets = np.arange(smooth.shape[1])
            if self.whole:
                parts = [self.whole[-1].take(2 * offsets + k, 1, mode="clip") for k in (-1, 0, 1)]
                smooth &= np.logical_and.reduce(parts)
            self.windows.append(windows)
            self.whole.append((smooth | (windows.max(axis=2) == -inf)) & (offsets >= 2))
        # By level, and then for even and odd blocks: the smooth tiles, and the rough ones.
        self.tiles = [
            [self._choose(level, odd) for odd in (0, 1)] for level in range(len(self.whole))
        ]

    def _choose(self, level: int, odd: int) -> list[Tiles]:
        windows, whole = self.windows[level], self.whole[level]
        offsets = np.arange(whole.shape[1])
        needed = (windows.max(axis=2) > -inf) & (offsets >= 2)
        if level + 1 < len(self.whole):
            needed &= ~self.whole[level + 1][:, (offsets + 1 - odd) // 2]
        found = []
        for is_smooth in (True, False) if level == 0 else (True,):
            distances, rows = map(np.array, np.nonzero((needed & (whole == is_smooth)).T))
            own = windows[rows, distances]
            by_fft = is_smooth and not self.is_best
            found.append(
                Tiles(rows, distances, own, rfft(np.exp(_less_chords(own))) if by_fft else own)
            )
        return found

    def cost(self, n_steps: int) -> float:
        """Of a sequence so long, in terms that are summed directly."""
        total = 0.0
        for level, (even, odd) in enumerate(self.tiles):
            for tiles, each in zip((*even, *odd), (FFT_COST, BLOCK)[: len(even)] * 2):
                total += each * np.maximum(n_steps - tiles.offsets * (BLOCK << level), 0).sum() / 2
        return total


def _tilted(logs: Array, slopes: Array) -> tuple[Array, Array]:
    """With a line added, as ratios to the largest; and that."""
    logs = logs + slopes * np.arange(logs.shape[1])
    top = logs.max(axis=1, keepdims=True)
    return np.exp(logs - finite(np, top)), top


class Convolution:
    """One pass over the blocks. Before each, fill in `starts` and `table` up to it."""

    def __init__(self, tiling: Tiling, n_blocks: int) -> None:
        self.tiling, self.n_blocks = tiling, n_blocks
        self.n_levels = min(len(tiling.tiles), ((n_blocks - 1) // 2).bit_length())
        unit = 1 << max(self.n_levels - 1, 0)
        shape = (tiling.n_rows, -(-n_blocks // unit) * unit * BLOCK)
        self.starts, self.table = np.full(shape, -inf), np.zeros(shape)
        self.totals = [np.zeros((shape[0], n_blocks)) for _ in range(self.n_levels)]

    def _tiles(self, level: int, block: int) -> Iterator[tuple[bool, Tiles, Array]]:
        """Whether they are smooth, the tiles that end in this block, and their starts' weights."""
        for is_smooth, every in zip((True, False), self.tiling.tiles[level][block % 2]):
            stop_if_abandoned()
            tiles = every.before(block)
            if len(tiles.rows):
                weights = np.empty((len(tiles.rows), BLOCK << level))
                arrays = self.starts, self.table, self.totals[level]
                stay_tiles.carry_starts(*arrays, *tiles[:2], block, weights)
                yield is_smooth, tiles, weights

    def _convolve(self, is_smooth: bool, tiles: Tiles, weights: Array) -> Array:
        sums, size, windows = np.empty_like(weights), weights.shape[1], tiles.windows
        if not is_smooth:
            stay_tiles.convolve_directly(weights, windows, self.tiling.is_best, sums)
        elif self.tiling.is_best:
            stay_tiles.maximize_by_halving(weights, windows, np.empty(size + 1, np.int64), sums)
        else:
            slopes = _slopes(windows)
            ratios, top = _tilted(weights, -slopes)
            np.log(irfft(rfft(ratios, 2 * size) * tiles.spectra)[:, size:], out=sums)
            sums += (top + windows[:, :1]) + slopes * np.arange(size, 2 * size)
        return sums

    def __iter__(self) -> Iterator[Array]:
        """For each block, (rows, `BLOCK`) sums, which lack the densities of that block."""
        n_rows, n_levels = self.tiling.n_rows, self.n_levels
        sums = [np.full((n_rows, BLOCK << level), -inf) for level in range(max(n_levels, 1))]
        for first in range(self.n_blocks):
            for level in reversed([k for k in range(n_levels) if first % (1 << k) == 0]):
                block, size = first >> level, BLOCK << level
                total = self.table[:, max(block - 1, 0) * size : block * size].sum(axis=1)
                self.totals[level][:, block - 1] = total
                if level == n_levels - 1:
                    sums[level][:] = -inf
                elif block % 2:
                    sums[level] = sums[level + 1][:, size:] + total[:, None]
                else:
                    sums[level] = sums[level + 1][:, :size].copy()
                for is_smooth, tiles, weights in self._tiles(level, block):
                    logs = self._convolve(is_smooth, tiles, weights)
                    stay_tiles.add_logs(logs, tiles.rows, self.tiling.is_best, sums[level])
            yield sums[0]

    def _probabilities(self, is_smooth: bool, tiles: Tiles, weights: Array, ends: Array) -> Array:
        """Of each tile's stays: by start, by end and by length."""
        size, windows = weights.shape[1], tiles.windows
        if not is_smooth:
            found = np.zeros(weights.shape), np.zeros(weights.shape), np.zeros(windows.shape)
            stay_tiles.count_directly(weights, ends, windows, *found)
            return found
        slopes = _slopes(windows)
        (starts, first), (ends, last) = _tilted(weights, -slopes), _tilted(ends, slopes)
        scale = np.exp(first + last + windows[:, :1] + slopes * size)
        of_starts, of_ends = rfft(starts, 2 * size), rfft(np.hstack([np.zeros_like(ends), ends]))
        by_length = np.maximum(irfft(of_ends * of_starts.conj()), 0) * np.exp(_less_chords(windows))
        return (
            scale * starts * irfft(of_ends * tiles.spectra.conj())[:, :size],
            scale * ends * irfft(of_starts * tiles.spectra)[:, size:],
            scale * by_length,
        )

    def count(self, ends: Array) -> tuple[Array, Array]:
        """With no pass, given all starts and ends: the stays at each step, and by length."""
        n_rows, n_steps = self.table.shape
        steps, lengths = np.zeros((n_rows, n_steps)), np.zeros((n_rows, n_steps))
        ends = np.pad(ends, ((0, 0), (0, n_steps - ends.shape[1])), constant_values=-inf)
        for level in range(self.n_levels):
            size = BLOCK << level
            table = self.table.reshape(n_rows, -1, size)
            weighed = ends.reshape(table.shape) + table.cumsum(axis=2)
            self.totals[level], blocks = table.sum(axis=2), np.zeros(table.shape[:2])
            for block in range(2, table.shape[1]):
                for is_smooth, tiles, weights in self._tiles(level, block):
                    own = weighed[tiles.rows, block]
                    *by_step, by_length = self._probabilities(is_smooth, tiles, weights, own)
                    stay_tiles.cover(*by_step, *tiles[:2], block, steps, blocks)
                    by_block = lengths.reshape(table.shape)
                    by_block[tiles.rows, tiles.offsets - 1] += by_length[:, :size]
                    by_block[tiles.rows, tiles.offsets] += by_length[:, size:]
            steps += blocks.repeat(size, axis=1)
        return steps, lengths
