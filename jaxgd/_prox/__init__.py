"""The proximal operator protocol that sets and penalties share, and algorithms for composite operators."""
