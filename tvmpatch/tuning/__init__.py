"""Searching for faster decisions, and keeping the winners as tuning records."""
