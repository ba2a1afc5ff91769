"""What runs the model fast: stacked weights, the loop over steps, graphs, and the runner.

Importing this package does not import TensorFlow; most of its modules do.
"""
