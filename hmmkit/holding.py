"""Holding parameters during Baum-Welch, by putting them back after each update."""

from typing import Any

import numpy as np

from . import tree
from .optimization.parameters import simplexes, with_declared_floats, with_scipy
from .optimization.restrictions import Restrictions, masks, rescaled
from .prepared import is_ready_made
from .registry import to_numpy


class Holding:
    """That is still an M-step if distributions are held whole, and probabilities in any part."""

    def __init__(self, guess: Any, restrictions: Restrictions) -> None:
        guess = with_declared_floats(guess, to_fit=False)
        self.simplexes = simplexes(guess)
        self.guess = with_scipy(restrictions.imposed_on(guess, self.simplexes))
        self.leaves, structure = tree.flatten(self.guess)
        self.names, (fixed, ties) = [*tree.leaf_names(structure)], restrictions.locate(self.guess)
        self.held = masks(fixed, self.leaves)

        parts: dict[str, list[Any]] = {}
        for name, held in zip(self.names, self.held):
            parts.setdefault(name.partition(".")[0], []).append(held.ravel())
        partly = {name for name, own in parts.items() if 0 < np.concatenate(own).mean() < 1}
        free_rows = is_ready_made(guess) and not (isinstance(guess.init, str) or guess.trans_prior)
        in_closed_form = {"init", "trans"} & set(self.names) if free_rows else set()
        self.is_exact = is_ready_made(guess) and not ties and partly <= in_closed_form

    def restored(self, hmm: Any) -> Any:
        leaves, structure = tree.flatten(hmm)
        for k, held in enumerate(self.held):
            if held.all():
                leaves[k] = self.leaves[k]
            elif held.any():
                before, after = to_numpy(self.leaves[k]), to_numpy(leaves[k])
                moved = (after * ~held).sum(axis=-1, keepdims=True) > 0
                leaves[k] = rescaled(np.where(held | ~moved, before, after), held, self.names[k])
        return with_scipy(tree.unflatten(structure, leaves))
