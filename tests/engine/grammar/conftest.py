from tests.engine.reply_harness import harness, special_harness  # noqa: F401
