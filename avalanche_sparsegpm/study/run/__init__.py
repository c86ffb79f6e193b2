"""Executes one run: builds its benchmark and model, trains, records and resumes."""
