"""The launches that make up each recursion. They read nothing back, and allocate nothing."""

from collections.abc import Mapping
from typing import Any

from triton import cdiv

from .kernels import marginals, messages, paths, repairs
from .plans import Plan

SCORES, ALPHA, GAMMA, COUNTS, BEST, RANDOM = "scores", "alpha", "gamma", "counts", "best", "random"
MAX_COUNTED_STEPS = 4096  # in one program's sums, so that float32 does not drift


def _counting(plan: Plan) -> tuple[int, int, int]:
    """The side of a tile of the matrix, the steps taken at once, and those in a block."""
    tile = min(plan.width, 32)
    rows = min(plan.fitting(4 * tile * tile), 128)
    even = cdiv(plan.n_steps * cdiv(plan.n_states, tile) ** 2, plan.tuning.threads // 16 or 1)
    return tile, rows, cdiv(max(min(even, MAX_COUNTED_STEPS), plan.n_states), rows) * rows


def buffers(plan: Plan, wanted: str, n_sequences: int, by_step: bool) -> dict[str, Any]:
    """The shape and kind of everything that `launch` writes, results and working room alike."""
    n_steps, n_states, n_chunks = plan.n_steps, plan.n_states, plan.n_chunks
    table, linked = ((n_steps, n_states), float), (n_chunks, n_states)
    room: dict[str, Any] = {
        "loglikelihoods": ((n_sequences,), float),
        "forward": table,
        "scores": ((n_steps,), float),
        "exits": ((2, n_chunks, n_states), float),
        "unsettled": ((16,), "int32"),
        "changed": ((n_chunks,), "int32"),
        "pending": ((n_chunks,), "int32"),
    }
    if plan.transfers:
        room |= {"transfers": ((*linked, n_states), float), "masses": (linked, float)}
    if wanted in (ALPHA, GAMMA, COUNTS):
        room["marginals"] = table
    if wanted in (GAMMA, COUNTS):
        room["backward"] = table
    if wanted == COUNTS:
        room |= {"log_alpha": table, "log_weights": table}
    if wanted == COUNTS and not by_step:
        room["sums"] = ((cdiv(n_steps, _counting(plan)[2]), 2, n_states, n_states), float)
    if wanted in (BEST, RANDOM):
        room |= {"pointers": (table[0], "int32"), "firsts": ((n_chunks, n_states), "int32")}
        room |= {"settled": ((n_chunks,), "int32"), "path": ((n_steps,), int)}
    return room


class Launches:
    """`arrays` are the inputs and the buffers, by name, as anything that Triton takes."""

    def __init__(self, plan: Plan, wanted: str, arrays: Mapping[str, Any]) -> None:
        self.plan, self.wanted, self.arrays = plan, wanted, arrays
        self.sizes = plan.n_steps, plan.n_states
        self.form = {"MAXIMAL": wanted == BEST, "BY_STEP": "which" in arrays}

    def _get(self, names: str) -> list[Any]:
        """An array that a kernel will not touch is stood in for."""
        return [self.arrays.get(name, self.arrays["table"]) for name in names.split()]

    def run(self, n_sequences: int) -> None:
        wanted = self.wanted
        self._sweep("forward", "moves log_moves")
        rows = 4096 if self.plan.n_steps > 4096 * n_sequences else 256
        scored = self._get("scores seq_ends loglikelihoods")
        marginals.score_sequences[n_sequences,](*scored, ROWS=rows)
        if wanted in (GAMMA, COUNTS):
            self._sweep("backward", "moves_into log_moves_into")
        if wanted in (ALPHA, GAMMA, COUNTS):
            self._marginals()
        if "sums" in self.arrays:
            self._count()
        if wanted in (BEST, RANDOM):
            self._path()

    def _sweep(self, side: str, moves: str) -> None:
        plan, chain = self.plan, self._get(f"table log_init {moves} which marks")
        sizes = (*self.sizes, plan.length, int(side == "backward"))
        options = {**self.form, "TILE": plan.tile, "WIDTH": plan.width, "num_warps": plan.warps}
        swept = self._get(f"{side} scores exits unsettled changed pending")

        def take_turn(turn: int) -> None:
            grid = (cdiv(plan.n_chunks, plan.lanes),)
            messages.sweep[grid](*chain, *swept, *sizes, turn, **options, LANES=plan.lanes)

        for turn in range(plan.turns + 1):
            take_turn(turn)
        if not plan.repairs:
            return
        last = (*sizes, plan.turns)
        repairs.chase[plan.n_chunks - 1,](*chain, *swept, *last, plan.longest_run, **options)
        if plan.transfers:
            grid = (cdiv(plan.n_chunks * plan.n_states, plan.lanes),)
            written = self._get("transfers masses unsettled pending")
            repairs.transfer[grid](*chain, *written, *last, **options, LANES=plan.lanes)
        linked = self._get(f"{side} scores exits unsettled pending transfers masses")
        repairs.link[1,](*chain, *linked, *last, **options)
        take_turn(plan.turns + 1)

    def _marginals(self) -> None:
        plan, rows = self.plan, self.plan.fitting(4 * self.plan.width)
        marginals.posterior[cdiv(plan.n_steps, rows),](
            *self._get("table forward backward marginals log_alpha log_weights"), *self.sizes,
            SMOOTHED=self.wanted != ALPHA, COUNTED=self.wanted == COUNTS,
            ROWS=rows, WIDTH=plan.width,
        )  # fmt: skip

    def _count(self) -> None:
        tile, rows, length = _counting(self.plan)
        grid = cdiv(self.plan.n_steps, length), *[cdiv(self.plan.n_states, tile)] * 2
        arrays = self._get("log_alpha log_weights log_moves marks sums")
        marginals.count_moves[grid](*arrays, *self.sizes, length, ROWS=rows, TILE=tile)

    def _path(self) -> None:
        plan, width = self.plan, self.plan.width
        tile = min(width, plan.fitting(16 * width))
        rows = plan.fitting(2 * tile * width)
        paths.point_back[cdiv(plan.n_steps, rows),](
            *self._get("table forward log_moves_into which marks uniforms pointers"), *self.sizes,
            **self.form, ROWS=rows, TILE=tile, WIDTH=width,
        )  # fmt: skip
        links, sizes = self._get("pointers firsts settled"), (*self.sizes, plan.length)
        grid, lanes = (cdiv(plan.n_chunks, plan.lanes),), plan.tuning.warp
        paths.compose[grid](*links, *sizes, LANES=plan.lanes, WIDTH=width, num_warps=plan.warps)
        paths.trace[cdiv(plan.n_chunks, lanes),](
            *links, self.arrays["path"], *sizes, LANES=lanes, num_warps=1
        )
