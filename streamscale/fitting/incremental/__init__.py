"""Adding data to a fit, and keeping its codes in the next."""
