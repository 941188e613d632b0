"""Everything that reads a jaxpr: closure conversion, hashing and static analysis."""
