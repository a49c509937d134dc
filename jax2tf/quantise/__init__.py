"""Deciding, on lowered graphs, what is stored and computed in fewer bits. Backends write it."""
