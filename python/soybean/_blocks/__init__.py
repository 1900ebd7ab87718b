"""The blocks of a model that are recorded whole: experts, scans, and attention with a cap or sinks."""
