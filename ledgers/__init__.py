"""Ledgers: the JSONL rows that runs append, SQL queries over them, and the HTML report."""
