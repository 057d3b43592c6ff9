"""Rates, rule selection and result tables: pure functions of the table of scores."""
