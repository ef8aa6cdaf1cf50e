"""The parts of `fib-apply tune`: running a command, a model's calls, and the expected saving."""
