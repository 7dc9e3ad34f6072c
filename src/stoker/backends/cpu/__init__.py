"""Lowers a graph to a flat program that the C++ in `kernels/` replays."""
