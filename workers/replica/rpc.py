"""Answers a model's quick calls, on a thread that no generation ever holds."""

import time
from contextlib import suppress

import msgspec
from redis import RedisError

from inference_site.api.http.wire import explain
from inference_site.jobs.rpc import Answer, Question, next_question, send_answer
from inference_site.protocols.body import read_body
from inference_site.protocols.fields import Fields
from inference_site.protocols.sources import read_detokenize, read_tokenize
from workers.replica.consumer import RECONNECT_SECONDS
from workers.replica.prompts import Prompts


def answer_questions(model_id: int, prompts: Prompts) -> None:
    while True:
        with suppress(RedisError):
            while True:
                if question := next_question(model_id):
                    send_answer(question, _answer(question, prompts))
        time.sleep(RECONNECT_SECONDS)


def _answer(question: Question, prompts: Prompts) -> Answer:
    try:
        fields = Fields(read_body(question.body))
        if question.topic == "detokenize":
            return Answer(msgspec.json.encode(prompts.detokenize(read_detokenize(fields))))
        source, pieces = read_tokenize(fields)
        return Answer(msgspec.json.encode(prompts.tokenize(source, pieces=pieces)))
    except Exception as error:
        return Answer(failure=explain(error))
