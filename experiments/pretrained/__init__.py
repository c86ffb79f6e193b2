"""Fine-tuning real pretrained models, which are loaded by name from the Hugging Face hub."""
