"""The planner, which decides what runs where, and the code that gives it its facts and stores its plans."""
