"""Dense and matrix-free linear algebra."""
