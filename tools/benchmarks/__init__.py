"""The benchmarks of docs/benchmarks.md. Run them with tools/bench."""
