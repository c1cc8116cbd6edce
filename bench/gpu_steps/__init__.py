"""The steps of gpu.py."""
