"""Benchmarks that compare Ferrule with other libraries. docs/performance.md has the method."""
