"""Searches for a distribution inside an ambiguity set whose risk exceeds the bound that drmpc reports.

Kernels, distances, safe sets and optimisers are written anew here. Only drmpc's public names are used.
"""
