"""The Django project: the API, the console and the tables. It never imports torch."""
