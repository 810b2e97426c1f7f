"""From a graph to handle calls: simplify, choose anchors, fuse, then place in memory."""
