"""Operations on a batch in memory, in NumPy, with no query to plan.

These kernels define every operation's bits. The lazy plan calls them too, for all but the simplest.
"""

from streamscale.backends.eager.kernels import Kernels
from streamscale.backends.eager.program import Program, through
from streamscale.backends.eager.tables import UnknownLog, unknown_category

__all__ = ["Kernels", "Program", "UnknownLog", "through", "unknown_category"]
