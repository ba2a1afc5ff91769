"""Images for training and validation, as one stream whose every position depends on the seed alone."""

from tfglow.data_loaders.dataset import Batch, Dataset
from tfglow.data_loaders.loading import check_data, open_data, open_split, problem_in

__all__ = ["Batch", "Dataset", "check_data", "open_data", "open_split", "problem_in"]
