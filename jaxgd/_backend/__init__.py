"""Everything that depends on the platform: control flow, matmul precision, sharding and the compilation cache."""
