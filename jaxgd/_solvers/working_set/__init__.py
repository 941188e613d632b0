"""The working-set solver, which restricts an objective g(Xw) to some columns of X."""
