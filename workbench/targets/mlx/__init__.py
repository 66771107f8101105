"""MLX's affine format, for mlx-lm."""
