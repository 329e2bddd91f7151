"""Pools and worker groups on Ray. No other package imports it."""
