"""Where and how work runs: device, precision, memory, ranks and the cache."""
