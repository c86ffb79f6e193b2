"""The schema of study files. This package does not import torch, so validation errors appear immediately."""
