"""Quantisation of lowered graphs: calibration, rounding, and the search for an error budget.

What a runtime can do comes from its backend's `Policy`, and the backend writes the result.
"""
