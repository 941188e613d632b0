"""The public entry points: argument handling and docstrings."""
