"""What `Auto(model=...)` makes of each column: docs/auto.md gives the rules in words."""
