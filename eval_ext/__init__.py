"""Evaluators: the AnonAct audit and the benchmarks."""
