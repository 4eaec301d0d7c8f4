"""The tuner, the profiler, and the database of tuned choices."""
