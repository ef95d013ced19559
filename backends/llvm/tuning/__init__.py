"""Choose prefetching, tile heights and the target by timing them on this machine. No choice changes a bit."""
