"""The stored form of solver state: serialization, checksum, migration and restoration."""
