from tests.engine.reply_harness import harness  # noqa: F401
