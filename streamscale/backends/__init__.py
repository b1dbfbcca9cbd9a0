"""Lowers frozen operations to something that runs them: one module a target."""
