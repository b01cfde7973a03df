"""Benchmarks of loopclip against reference implementations. docs/speed.md gives their results."""
