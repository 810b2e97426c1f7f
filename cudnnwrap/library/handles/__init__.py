"""The four handles of a Handler. Arguments are checked here, once for all backends."""
