"""Operations as a lazy Polars plan. Every expression is elementwise, so the plan streams."""

from streamscale.backends.polars.plan import Plan, name_clash, through
from streamscale.backends.polars.tables import UnknownLog, unknown_category

__all__ = ["Plan", "UnknownLog", "name_clash", "through", "unknown_category"]
