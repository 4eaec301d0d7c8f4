"""Work-groups of one item, explicit vectors and register tiles, for CPU runtimes."""
