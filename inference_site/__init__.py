"""The Django project: the API, the admin and the tables. It never imports torch."""
