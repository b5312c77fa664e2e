"""A budget that counts work, so that the same problem always gets the same answer."""

import time


class Budget:
    """A unit is about a microsecond of one core. The clock only stops a search that is far slower than that."""

    def __init__(self, work: float) -> None:
        self.work = work
        self._deadline = time.monotonic() + 300 + work * 3e-5

    def spend(self, work: float) -> None:
        self.work -= work

    @property
    def seconds(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    @property
    def stop_reason(self) -> str | None:
        if not self.seconds:
            return "clock"
        return "budget" if self.work <= 0 else None
