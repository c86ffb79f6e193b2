"""Protection for Hugging Face models and their `Trainer`. It needs the extra `huggingface`."""

from .callback import ProjectionCallback
from .forgetting_report import ForgettingReport
from .retention_callback import RetentionCallback
from .sampling import own_samples

__all__ = ["ForgettingReport", "ProjectionCallback", "RetentionCallback", "own_samples"]
