"""`Scale` and its four presets."""

from streamscale.core.errors import UsageError
from streamscale.operations import Clamp, Operation, Stretch
from streamscale.steps import options
from streamscale.steps.method import Center, Method, Spread
from streamscale.steps.options import GroupBy
from streamscale.steps.scaling import Scaling
from streamscale.steps.selection import Columns


class Scale(Scaling):
    """`(x - center) / scale`, with any centre and any scale.

    `l1` is the mean absolute deviation about the median. `nonzero_median` is the median size of
    the non-zero values, for sparse columns with outliers.
    """

    name = "scale"

    def __init__(
        self,
        *columns: Columns,
        center: Center = None,
        scale: Spread = None,
        by: GroupBy = None,
        min_group_size: int = 2,
        per_element: bool = False,
    ) -> None:
        super().__init__(columns, by, min_group_size, per_element)
        self.center = options.one_of("center", center, "mean", "median", "min", None)
        self.scale = options.one_of(
            "scale", scale, "std", "iqr", "l1", "range", "max_abs", "nonzero_median", None
        )

    @property
    def method(self) -> Method:
        return Method(self.center, self.scale)


class Standard(Scaling):
    """The z-score: subtract the mean and divide by the standard deviation."""

    name = "standard"

    def __init__(
        self,
        *columns: Columns,
        center: bool = True,
        ddof: int = 0,
        by: GroupBy = None,
        min_group_size: int = 2,
        per_element: bool = False,
    ) -> None:
        super().__init__(columns, by, min_group_size, per_element)
        self.center = options.flag("center", center)
        self.ddof = options.whole("ddof", ddof, 0)

    @property
    def method(self) -> Method:
        return Method("mean" if self.center else None, "std", ddof=self.ddof)


class Robust(Scaling):
    """Subtract the median and divide by the interquartile range, which outliers hardly move."""

    name = "robust"

    def __init__(
        self,
        *columns: Columns,
        center: bool = True,
        quantile_range: tuple[float, float] = (25, 75),
        unit_variance: bool = False,
        by: GroupBy = None,
        min_group_size: int = 2,
        per_element: bool = False,
    ) -> None:
        super().__init__(columns, by, min_group_size, per_element)
        self.center = options.flag("center", center)
        self.quantile_range = options.interval("quantile_range", quantile_range, 0, 100)
        self.unit_variance = options.flag("unit_variance", unit_variance)
        if self.unit_variance and not all(0 < end / 100 < 1 for end in self.quantile_range):
            raise UsageError("unit_variance=True needs a quantile_range strictly inside 0 to 100.")

    @property
    def method(self) -> Method:
        center: Center = "median" if self.center else None
        return Method(
            center, "iqr", quantile_range=self.quantile_range, unit_variance=self.unit_variance
        )


class MaxAbs(Scaling):
    """Divide by the largest absolute value. Zero stays zero."""

    name = "max_abs"

    def __init__(
        self,
        *columns: Columns,
        by: GroupBy = None,
        min_group_size: int = 2,
        per_element: bool = False,
    ) -> None:
        super().__init__(columns, by, min_group_size, per_element)

    @property
    def method(self) -> Method:
        return Method(None, "max_abs")


class MinMax(Scaling):
    """Map the training range onto `feature_range`. `clip` holds later values within it too."""

    name = "min_max"

    def __init__(
        self,
        *columns: Columns,
        feature_range: tuple[float, float] = (0, 1),
        clip: bool = False,
        by: GroupBy = None,
        min_group_size: int = 2,
        per_element: bool = False,
    ) -> None:
        super().__init__(columns, by, min_group_size, per_element)
        self.feature_range = options.interval("feature_range", feature_range)
        self.clip = options.flag("clip", clip)

    @property
    def method(self) -> Method:
        return Method("min", "range")

    @property
    def afterwards(self) -> tuple[Operation, ...]:
        low, high = self.feature_range
        stretch = [] if (low, high) == (0, 1) else [Stretch(high - low, low)]
        clamp = [Clamp(low, high, guard=True)] if self.clip else []
        return (*stretch, *clamp)
