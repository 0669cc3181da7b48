"""Holds the recipes for tensor models, and for ensembles of them."""
