"""Model inspection, and the tracing of forward passes."""
