"""Conversion of raw columns to numbers, timestamps and tag sets, including the parsing of text."""
