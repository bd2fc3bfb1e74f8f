import json
import re
import threading
from dataclasses import replace

import jsonschema
import pytest

from engine import LLM, GuidedDecodingParams, InvalidRequest, SamplingParams, StructuredOutputsParams
from engine.grammar import checker
from engine.grammar.schemas import closed
from engine.sampling import matchers
from engine.types.messages import EngineRequest, Prompt
from engine.types.results import CompletionOutput
from tests.checkpoints import EOS, make_tokenizer
from tests.engine.driving import LOOPS, answers, cramped, drain, generate, random_prompts
from tests.replies import DIGIT, SCHEMAS, record, tool


def held_to(max_tokens=200, settings=(), **structure):
    return SamplingParams(
        seed=1, max_tokens=max_tokens, structured_outputs=StructuredOutputsParams(**structure), **dict(settings)
    )


@pytest.mark.parametrize("each", [2, pytest.param(8, marks=pytest.mark.long)])
def test_smollm2s_sampled_answers_fit_their_schemas(smollm2_folder, each):
    llm = LLM(smollm2_folder, device="cpu")
    chats = [[{"role": "user", "content": "Give me a short JSON record."}]] * len(SCHEMAS)
    params = [held_to(72, {"n": each, "temperature": 1}, json=schema) for schema in SCHEMAS.values()]
    stopped = 0
    for schema, result in zip(SCHEMAS.values(), llm.chat(chats, params, use_tqdm=False), strict=True):
        for output in result.outputs:
            if output.finish_reason == "stop":
                jsonschema.validate(json.loads(output.text), schema, format_checker=jsonschema.FormatChecker())
                stopped += 1
    print(f"{stopped} of {each * len(SCHEMAS)} answers to {len(SCHEMAS)} schemas ended with stop, and those all fit.")
    assert len(SCHEMAS) >= 25 and stopped >= 20 * each


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"choice": ["a/b", 'é "x"', "<|im_end|>", "\x7f\0\\"]}, r'a/b|é "x"|<\|im_end\|>|\x7f\x00\\'),
        ({"regex": r"\d{3}/[ab]+\."}, r"[0-9]{3}/[ab]+\."),
        ({"regex": r"^\w\n$"}, r"[a-zA-Z0-9_]\n"),
        ({"grammar": 'root ::= "(" root ")" | [xy]'}, r"\(*[xy]\)*"),
        ({"grammar": 'start: "n=" N\nN: /[1-5]/'}, r"n=[1-5]"),
        ({"json": json.dumps(record(a=DIGIT)), "disable_any_whitespace": True}, r'\{"a": ?\d\}'),
        ({"json": record(a=DIGIT), "whitespace_pattern": "\t"}, r'\{\t?"a"\t?:\t?\d\t?\}'),
    ],
)
def test_each_kind_of_structure_is_followed(llm, structure, pattern):
    for output in generate(llm, [[5]], held_to(settings={"n": 12}, **structure))[0].outputs:
        assert output.finish_reason == "stop" and re.fullmatch(pattern, output.text)


def test_the_older_name_does_the_same(llm):
    params = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["one two"]))
    assert generate(llm, [[5]], params)[0].outputs[0].text == "one two"


def test_both_names_together_are_refused():
    with pytest.raises(InvalidRequest, match="guided_decoding"):
        replace(held_to(regex="a"), guided_decoding=GuidedDecodingParams(regex="b"))


@pytest.mark.parametrize("space", " \n\t")
def test_a_model_that_favours_spaces_still_closes_its_object(llm, space):
    bias = dict.fromkeys(make_tokenizer().encode(space).ids, 100)
    output = generate(llm, [[5]], held_to(150, {"logit_bias": bias}, json=record(a=DIGIT)))[0].outputs[0]
    assert output.finish_reason == "stop" and list(json.loads(output.text)) == ["a"]


A, B = ({"type": "object", "properties": {key: DIGIT}, "required": [key]} for key in "ab")


def holding(inner):
    return {"type": "object", "properties": {"oneOf": inner}, "required": ["oneOf"], "$defs": {"a": A}}


@pytest.mark.parametrize(
    ("schema", "keys"),
    [
        (A, ["a"]),
        (holding(A), ["oneOf", "a"]),
        (holding({"anyOf": [{"$ref": "#/$defs/a"}]}), ["oneOf", "a"]),
        (holding({"type": "array", "items": {"allOf": [A]}, "minItems": 1, "maxItems": 1}), ["oneOf", "a"]),
        (holding({"const": {"properties": {"a": 1}}}), ["oneOf", "properties", "a"]),
    ],
)
def test_a_model_that_favours_commas_adds_no_keys_to_those_listed_in_an_answer_or_a_call(llm, schema, keys):
    commas = {"logit_bias": dict.fromkeys(make_tokenizer().encode(",").ids, 100)}
    answer = generate(llm, [[5]], held_to(settings=commas, json=schema))[0].outputs[0]
    options = {"tools": [tool("f", schema)], "tool_choice": "required", "parallel_tool_calls": False}
    prompt = llm._prompts.from_chat([{"role": "user", "content": "?"}], **options)
    llm.engine.add(
        EngineRequest("r", replace(prompt, token_ids=(5,)), SamplingParams(seed=1, max_tokens=200, **commas))
    )
    for text in (answer.text, CompletionOutput.join(drain(llm.engine)).tool_calls[0].arguments):
        jsonschema.validate(json.loads(text), schema)
        assert re.findall(r'"(\w+)"', text) == keys


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {}},
        A | {"additionalProperties": True},
        A | {"required": ["b"]},
        A | {"minProperties": 2},
        A | {"patternProperties": {"^b": DIGIT}},
        A | {"anyOf": [B]},
        A | {"const": {"a": 1, "b": 2}},
        B | {"$ref": "#/$defs/a", "$defs": {"a": A}},
        {"allOf": [A, B]},
    ],
)
def test_a_schema_that_asks_for_other_keys_or_combines_objects_stays_open(schema):
    assert closed(json.dumps(schema)) == schema


def test_a_complete_answer_ends_short_of_min_tokens_and_stays_whole_with_ignore_eos(llm):
    short = generate(llm, [[5]], held_to(9, {"min_tokens": 8}, choice=["Yes"]))[0].outputs[0]
    endless = generate(llm, [[5]], held_to(9, {"ignore_eos": True}, choice=["Yes"]))[0].outputs[0]
    assert (short.text, short.finish_reason) == ("Yes", "stop")
    assert (endless.text, endless.finish_reason, len(endless.token_ids)) == ("Yes", "length", 9)


@pytest.mark.parametrize("loop", LOOPS)
def test_constrained_and_free_requests_share_a_batch_through_preemption(tiny, llm, loop):
    prompts = random_prompts([20, 40, 33, 7, 50, 28])
    penalised = {"frequency_penalty": 0.5, "logprobs": 1}
    params = [held_to(60, penalised, json=SCHEMAS[name]) for name in ("nested", "formats", "array")]
    params += [SamplingParams(seed=2, max_tokens=60, **penalised)] * 3
    alone = [generate(llm, [prompt], one)[0] for prompt, one in zip(prompts, params, strict=True)]
    crowded = cramped(tiny, tokens=192, **LOOPS[loop])
    assert answers(generate(crowded, prompts, params)) == answers(alone)
    assert crowded.engine.scheduler.preemptions


def test_a_resumed_attempt_carries_on_inside_a_tool_call(llm):
    options = {"tools": [tool("f", SCHEMAS["pattern"])], "tool_choice": "required", "parallel_tool_calls": False}
    prompt = llm._prompts.from_chat([{"role": "user", "content": "?"}], **options)
    request = EngineRequest("r", replace(prompt, token_ids=(5, 6)), SamplingParams(seed=3, max_tokens=99))
    llm.engine.add(request)
    calm = drain(llm.engine)
    jsonschema.validate(json.loads(CompletionOutput.join(calm).tool_calls[0].arguments), SCHEMAS["pattern"])
    for cut in range(1, len(calm), 5):
        llm.engine.add(replace(request, resume=(tuple(delta.token_ids[0] for delta in calm[:cut]),)))
        assert [replace(delta, cached_tokens=0) for delta in drain(llm.engine)] == calm[cut:]


def test_prompts_that_share_a_grammar_compile_it_once_and_follow_it_apart(llm, monkeypatch):
    written, write = [], matchers.write_grammar
    monkeypatch.setattr(matchers, "write_grammar", lambda *given: written.append(given) or write(*given))
    results = llm.generate([[5 + i] for i in range(20)], held_to(choice=["Yes", "No"]), use_tqdm=False)
    assert len(written) == 1 and {result.outputs[0].text for result in results} <= {"Yes", "No"}


def test_an_owners_slow_grammars_hold_up_no_others(llm, monkeypatch):
    may_finish, write = threading.Event(), matchers.write_grammar

    def slow_unless_yes(structure, reply):
        assert structure.choice == ("Yes",) or may_finish.wait(30)
        return write(structure, reply)

    monkeypatch.setattr(matchers, "write_grammar", slow_unless_yes)
    for name in "abc":
        llm.engine.add(EngineRequest(name, Prompt((5,)), held_to(choice=[name]), owner="crowd"))
    llm.engine.add(EngineRequest("other", Prompt((5,)), held_to(choice=["Yes"]), owner="other"))
    while not (deltas := llm.engine.step()):
        pass
    may_finish.set()
    drain(llm.engine)
    assert [delta.request_id for delta in deltas] == ["other"]


def test_others_keep_stepping_while_a_grammar_compiles_and_it_can_be_aborted(llm, monkeypatch):
    may_finish, write = threading.Event(), matchers.write_grammar
    monkeypatch.setattr(matchers, "write_grammar", lambda *given: may_finish.wait(30) and write(*given))
    for name in ("slow", "aborted"):
        llm.engine.add(EngineRequest(name, Prompt((5,)), held_to(choice=["Yes"])))
    llm.engine.add(EngineRequest("free", Prompt((5,)), SamplingParams(max_tokens=5, ignore_eos=True)))
    assert [delta.request_id for _ in range(6) for delta in llm.engine.step()] == ["free"] * 5
    llm.engine.abort("aborted")
    may_finish.set()
    aborted, *slow = drain(llm.engine)
    assert (aborted.finish_reason, CompletionOutput.join(slow).text, slow[-1].token_ids) == ("abort", "Yes", (EOS,))


@pytest.mark.parametrize(
    ("structure", "named"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"not": {"multipleOf": 2}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json": {"type": "string", "pattern": r"(a)\1"}}, "backreference"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"$ref": "#/$defs/gone"}}, "gone"),
        ({"json": "{"}, "valid JSON"),
        ({"json": [1]}, "object"),
        ({"regex": "("}, "unclosed"),
        ({"regex": "a" * 2**20 + "a"}, "at most"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "start: <|unknown|>"}, "unknown"),
        ({"grammar": "start: r0\nr9000: /a/\n" + "".join(f"r{i}: r{i + 1} /a/\n" for i in range(9000))}, "too deeply"),
        (
            {"json": {"$ref": "#/$defs/0", "$defs": {i: {"$ref": f"#/$defs/{(i + 1) % 20000}"} for i in range(20000)}}},
            "too deeply",
        ),
        ({"choice": []}, "at least one"),
        ({"choice": ["\ud800"]}, "whole characters"),
        ({"choice": ["a"], "regex": "a"}, "exactly one"),
        ({}, "exactly one"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(llm, structure, named):
    with pytest.raises(InvalidRequest, match=named) as refusal:
        generate(llm, [[5]], held_to(**structure))
    assert refusal.value.param.startswith("structured_outputs") and len(refusal.value.message) < 700
    assert not llm.engine.has_work


def test_a_tool_whose_schema_no_value_fits_is_still_called_offline(llm):
    tools, params = [tool("f", record(a=DIGIT | {"minimum": 10}))], SamplingParams(seed=1, max_tokens=60)
    (result,) = llm.chat([{"role": "user", "content": "?"}], params, tools=tools, tool_choice="required")
    assert result.outputs[0].tool_calls[0].name == "f"


def test_a_grammar_that_takes_too_long_to_compile_is_refused(llm, monkeypatch):
    monkeypatch.setattr(checker, "MAX_SECONDS", 1)
    with pytest.raises(InvalidRequest, match="more than 1 seconds"):
        generate(llm, [[5]], held_to(regex="a?" * 60_000))


def test_a_grammar_that_fails_in_the_engine_ends_only_its_own_request(llm):
    llm.engine.add(EngineRequest("bad", Prompt((5,)), held_to(regex="(")))
    llm.engine.add(EngineRequest("good", Prompt((5,)), held_to(choice=["Yes"])))
    endings = {delta.request_id: (delta.finish_reason, delta.error_param) for delta in drain(llm.engine)}
    assert endings == {"bad": ("error", "structured_outputs"), "good": ("stop", None)}
