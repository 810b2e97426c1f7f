"""Enums, errors, descriptors and small utilities. Nothing here knows of a device."""
