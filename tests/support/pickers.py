"""Pickers, which make a compile take other schedules than its best guesses."""

import random


def drawing(seed, prefer=None):
    """Draws each op's schedule from all that it lists, and the default one time in four.

    An op whose default family is a prefix of the kernel name `prefer` stays in that family.
    """
    draw = random.Random(seed)

    def pick(_op, candidates):
        family = candidates[0].family
        if draw.random() < 1 / 4:
            return candidates[0]
        if not (prefer or "").startswith(family):
            family = draw.choice(sorted({x.family for x in candidates}))
        return draw.choice([x for x in candidates if x.family == family])

    return pick


class InTurn:
    """Gives each op that `family` can compute the next of that family's schedules."""

    def __init__(self, family):
        self.family, self.listed, self.picked = family, [], []

    def __call__(self, _op, candidates):
        if not (own := [x for x in candidates if x.family == self.family]):
            return candidates[0]
        self.listed = own
        self.picked.append(own[len(self.picked) % len(own)])
        return self.picked[-1]
