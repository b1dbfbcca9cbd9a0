"""From steps to the statistics that they need, and from the answers to a graph."""
