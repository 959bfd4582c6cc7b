"""A pace that stops work at a chosen moment."""

from longhaul.preemption import Paused, Preemption


class StopAt(Preemption):
    """Says yes from its n-th question on. With `by_clock`, only to those that need some time."""

    def __init__(self, nth=float("inf"), by_clock=False):
        self.nth, self.by_clock, self.asked = nth, by_clock, 0
        self.began = self.done = None

    def begin(self, done, unit):
        assert self.began is None
        self.began = self.done = done

    def should_stop(self, needed_s=0.0):
        assert self.began is not None
        self.asked += 1
        return self.asked >= self.nth and (needed_s > 0 or not self.by_clock)

    def saved(self, done):
        assert done >= self.done
        self.done = done


def in_attempts(work, stops, **options):
    """Run `work(preemption)` with each stop, then to its end. Returns its result and the paces."""
    paces = []
    for nth in [*stops, float("inf")]:
        paces.append(StopAt(nth, **options))
        try:
            result = work(paces[-1])
        except Paused:
            continue
        break
    # Each attempt found just what the one before had claimed to keep.
    assert [preemption.began for preemption in paces[1:]] == [
        preemption.done for preemption in paces[:-1]
    ]
    return result, paces
