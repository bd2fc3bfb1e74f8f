"""Reads a CSV file or a workbook, makes a request of each row, and writes the table back with the answers."""
