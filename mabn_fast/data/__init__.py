"""Datasets, sampling and augmentation. Knows no model."""

from mabn_fast.data.batch import Batch
from mabn_fast.data.catalog import DATASETS, list_domains, open_dataset
from mabn_fast.data.dataset import Dataset
from mabn_fast.data.images import read_image
from mabn_fast.data.loading import row_batches, training_batches, unlabeled
from mabn_fast.data.preprocessing import Preprocessing, normalise
from mabn_fast.data.sampling import Draw

__all__ = [
    "DATASETS",
    "Batch",
    "Dataset",
    "Draw",
    "Preprocessing",
    "list_domains",
    "normalise",
    "open_dataset",
    "read_image",
    "row_batches",
    "training_batches",
    "unlabeled",
]
