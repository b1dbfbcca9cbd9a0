"""Opening the pickles of earlier releases, which name modules that have since moved."""

import sys

from streamscale.core import errors

sys.modules["streamscale.errors"] = errors
