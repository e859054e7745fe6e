"""Benchmarks of `nxgraph serve`. Each starts its own servers, and talks to them on loopback."""
