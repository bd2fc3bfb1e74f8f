"""What every form of the console gets: it acts once, keeps others' changes, and is recorded with its values."""
