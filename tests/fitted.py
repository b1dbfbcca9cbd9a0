"""One small fit, and what it gives, for the tests of what goes into and out of a scaler."""

import streamscale as ss
from tests.support import sample

STEPS = [ss.Standard("x"), ss.Robust("heavy"), ss.OneHot("city")]
FRAME = sample()
SCALER = ss.fit(FRAME, STEPS)
EXPECTED = SCALER.transform(FRAME)
