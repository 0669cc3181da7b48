"""Measures speed, mostly as ratios within one run. See docs/performance.md."""
