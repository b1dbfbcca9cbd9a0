"""Frozen parameters, applied to whatever kind of data the caller holds."""
