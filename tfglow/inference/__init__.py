"""Using a trained model. Importing this package does not import TensorFlow."""

from tfglow.inference.editing import Attributes
from tfglow.inference.evaluation import Evaluation
from tfglow.inference.faults import OverflowWarning, RoundTripError
from tfglow.inference.loaded import LoadedGlow
from tfglow.inference.scoring import Scores

__all__ = ["Attributes", "Evaluation", "LoadedGlow", "OverflowWarning", "RoundTripError", "Scores"]
