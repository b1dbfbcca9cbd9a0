"""Where work runs, in what order, and within how much memory."""
