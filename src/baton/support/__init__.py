"""Mechanisms that several packages need: processes, threads, retries, files and secrets.

Reward workers import some of these modules, so each imports only the standard library at first,
and only `aio` imports asyncio.
"""
