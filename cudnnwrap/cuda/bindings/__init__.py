"""Signature tables of the NVIDIA libraries, and the status check."""
