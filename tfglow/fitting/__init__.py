"""Training a model that a script or a notebook holds."""
