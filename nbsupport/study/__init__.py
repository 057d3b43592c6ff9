"""A run of the study: its configuration, its cached stages, its output, and the commands."""
