"""The versioned recipe file, presets, and fitting a recipe to a model."""
