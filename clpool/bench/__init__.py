"""The load generator behind `clpool bench` and `clpool load`."""
