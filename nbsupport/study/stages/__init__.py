"""The steps of a run. Each result is computed by a function of explicit arguments, and cached."""
