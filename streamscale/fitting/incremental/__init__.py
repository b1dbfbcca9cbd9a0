"""Incremental fitting adds data to a fit, or carries its codes over to a new one."""
