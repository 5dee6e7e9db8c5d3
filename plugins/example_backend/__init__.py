"""An example plugin: matrix products in float64."""
