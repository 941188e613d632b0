"""An optimisation problem as functions of one real vector."""
