"""Pure tensor functions: grids, roundings and packing."""
