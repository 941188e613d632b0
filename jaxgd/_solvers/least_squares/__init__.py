"""What `least_squares` adds to `minimize`: the choice of solver, the covariance, and the advice in a warning."""
