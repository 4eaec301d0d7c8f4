"""Child processes, shared memory and wake-ups: the only code that knows the operating system."""
