"""Most vectors lie well inside their arrays. One test can tell, and they then take code that has no masks."""

from tvm import tirx

from tvmpatch.lowering.nests import integer

from .lanes import Algebra, Expr, Lanes, constant


class Interior:
    """What a step of vectors has taken for granted while it was translated."""

    def __init__(self, algebra: Algebra) -> None:
        self._algebra = algebra
        self._greatest: dict[int, int] = {}  # This holds the greatest offset from each base.

    def assume(self, lanes: Lanes, negative: bool) -> bool:
        """Assume that all the lanes are below zero, or that none is. This gives False if that cannot be tested before
        the step."""
        lanes = lanes if negative else self._algebra.apply(tirx.Sub, constant(-1), lanes)
        if any(not base or base in self._algebra.late for base, _ in lanes):
            return False
        for base, offset in lanes:
            self._greatest[base] = max(self._greatest.get(base, offset), offset)
        return True

    def assume_within(self, ends: Lanes, buffer: Expr, starts_within: bool) -> bool:
        """Assume that a load's two ends are in its buffer."""
        algebra, length = self._algebra, buffer.ty.shape[0]
        length = constant(length.value) if isinstance(length, tirx.IntImm) else algebra.symbol(length)
        before = () if starts_within else algebra.apply(tirx.Sub, constant(-1), ends[:1])
        return self.assume((*before, *algebra.apply(tirx.Sub, ends[1:], length)), negative=True)

    @property
    def holds(self) -> Expr | None:
        """The test of all that was assumed, or None if nothing was."""
        tests = [self._algebra.scalar(lane) < integer(0) for lane in self._greatest.items()]
        return tirx.all(*tests) if tests else None
