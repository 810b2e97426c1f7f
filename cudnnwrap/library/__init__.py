"""Level 1 apart from any backend: the handles, each call's checks, and prepared operations."""
