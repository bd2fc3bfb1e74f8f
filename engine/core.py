"""The engine: add requests, abort them, and step. Every choice that is added gets exactly one final delta."""

from array import array
from concurrent import futures

from engine.checkpoints.hub import Progress
from engine.grammar.builder import is_constrained
from engine.kernels.interface import BLOCK_SIZE, NO_TOKEN
from engine.loader.startup import load_model
from engine.outputs.answer import Answer
from engine.outputs.choice import ChoiceStream
from engine.runner.encoder import Encoder
from engine.sampling.matchers import Guides
from engine.sampling.sampler import Sample, Samples
from engine.sampling.scores import Scores
from engine.sampling.speculation import Speculator
from engine.scheduling.blocks import BlockPool
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence
from engine.types.config import EngineConfig, Speculation
from engine.types.errors import InvalidRequest
from engine.types.messages import Delta, EngineRequest, TokenLogprobs
from engine.types.params import SamplingParams

IDLE_SECONDS = 0.005  # that a step with nothing to run waits for a grammar


class Engine:
    """For one thread at a time. After an exception from `step`, only `reset` makes it usable again."""

    def __init__(self, config: EngineConfig, on_progress: Progress | None = None) -> None:
        self._config = config
        self._model = load_model(config, on_progress)
        self.info = self._model.info
        self.guides = Guides(self._model.vocabulary, self.info.vocab_size, self.info.eos_token_ids)
        self.reset()

    def reset(self) -> None:
        """Forget every request, without final deltas, and all that is cached."""
        runner, limits = self._model.runner, self._model.runner.limits
        pool = BlockPool(
            runner.blocks, BLOCK_SIZE, caching=self._config.enable_prefix_caching and not runner.is_recurrent
        )
        self.scheduler = Scheduler(pool, token_budget=limits.token_budget, max_sequences=limits.max_sequences)
        self.encoder = Encoder(self._model.tower, runner.step_flops)
        speculative = self._config.speculative_config
        self.speculator = (
            Speculator(Speculation.read(speculative), pool, self._model.cheap_rows) if speculative else None
        )
        self._unfinished: dict[str, dict[Sequence, ChoiceStream]] = {}
        self._held: dict[
            Sequence, ChoiceStream
        ] = {}  # until their grammar has compiled, or a sibling has scored the prompt
        self._deltas: list[Delta] = []
        self._in_flight: Samples | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished or self._deltas or self._in_flight)

    def add(self, request: EngineRequest) -> None:
        """Raises `InvalidRequest`, and then nothing was added. A grammar that can't be compiled ends in an error."""
        params = self.info.admit(request.prompt, request.params)
        if request.id in self._unfinished:
            raise InvalidRequest(f"The request id {request.id} is in use.", "id")
        if not (sequences := self._sequences(request, params)):
            return
        if is_constrained(params.structured_outputs, request.prompt.reply):
            delivered = [sequence.tokens[sequence.prompt_length :] for sequence in sequences]
            matchers = self.guides.start(params.structured_outputs, request.prompt.reply, delivered, request.owner)
            for sequence, matcher in zip(sequences, matchers, strict=True):
                sequence.matcher = matcher
        self._unfinished[request.id] = choices = self._choices(request, sequences)
        if request.prompt.media:
            self.encoder.add(request, sequences)
        else:
            self._held |= choices
        for sequence, choice in list(choices.items()):
            if ending := choice.replay():
                self._emit(sequence, ending)

    def abort(self, request_id: str) -> None:
        """The final deltas come from the next step. A request that has ended is left alone."""
        for sequence, choice in list(self._unfinished.get(request_id, {}).items()):
            self._emit(sequence, choice.cut_short("abort"))

    def step(self) -> list[Delta]:
        if self.encoder.jobs:
            encoded = self.encoder.advance(self.scheduler.waiting)
            self._held |= {one: self._unfinished[one.request_id][one] for one in encoded}
        self._release()
        runner, chunks = self._model.runner, self.scheduler.schedule()
        launched = None
        if chunks:
            chunks = self.speculator.extend(chunks) if self.speculator else chunks
            runner.run(chunks)
            if any(chunk.sequence.matcher for chunk in chunks):  # a mask follows from the token before it
                self._read()
            launched = runner.sample(chunks)
        elif compiling := [sequence.matcher.compiled for sequence in self._held if sequence.matcher]:
            futures.wait(compiling, IDLE_SECONDS, futures.FIRST_COMPLETED)
        self._read()  # the step before this one, while the device works on this one
        self._in_flight = launched
        if not self._model.overlaps:
            self._read()
        deltas, self._deltas = self._deltas, []
        return deltas

    def _sequences(self, request: EngineRequest, params: SamplingParams) -> list[Sequence]:
        resume = request.resume or ((),) * params.n
        if len(resume) != params.n:
            raise InvalidRequest(f"resume must have an entry for each of the {params.n} choices.", "resume")
        for delivered in resume:
            self.info.check_ids("resume", delivered or ())
        prompt, media = array("i", request.prompt.token_ids), request.prompt.without_pixels().media
        longest = len(prompt) + (params.max_tokens or 1)  # with max_tokens 0, one token is drawn and dropped
        shared = (len(prompt), longest, request.cache_salt, request.group, media, request.low_priority, request.owner)
        bidirectional = tuple(run for item in media for run in item.bidirectional)
        return [
            Sequence(request.id, index, params, prompt + array("i", delivered), *shared, bidirectional=bidirectional)
            for index, delivered in enumerate(resume)
            if delivered is not None
        ]

    def _choices(self, request: EngineRequest, sequences: list[Sequence]) -> dict[Sequence, ChoiceStream]:
        params, vocabulary = sequences[0].params, self._model.vocabulary
        scoring = [one for one in sequences if params.prompt_logprobs is not None and not one.generated]
        prompt_logprobs: list[TokenLogprobs] = []
        choices = {}
        for sequence in sequences:
            answer = Answer(params, vocabulary, self.info.eos_token_ids, request.prompt.reply)
            choices[sequence] = ChoiceStream(
                sequence, answer, vocabulary, prompt_logprobs if sequence in scoring else None
            )
        if scoring:
            scoring[0].unscored = range(scoring[0].prompt_length - 1)
            choices[scoring[0]].score_prompt(Scores(0.0, 0, [], []))
        return choices

    def _release(self) -> None:
        for sequence, choice in list(self._held.items()):
            if (matcher := sequence.matcher) and not matcher.compiled.done():
                continue
            if matcher and matcher.error:
                self._emit(sequence, choice.cut_short("error", matcher.error))
            elif sequence.unscored or not choice.awaits_prompt_logprobs:
                del self._held[sequence]
                self.scheduler.add(sequence)

    def _read(self) -> None:
        samples, self._in_flight = self._in_flight, None
        if samples is None:
            return
        for sequence, scores in samples.read_prompts():
            if choice := self._choice(sequence):
                choice.score_prompt(scores)
        for sample in self.speculator.confirm(samples.read()) if self.speculator else samples.read():
            if choice := self._choice(sample.sequence):
                self._emit(sample.sequence, self._accept(sample, choice))

    def _choice(self, sequence: Sequence) -> ChoiceStream | None:
        """None if it ended while a step was in flight."""
        return self._unfinished.get(sequence.request_id, {}).get(sequence)

    def _accept(self, sample: Sample, choice: ChoiceStream) -> Delta:
        sequence, token, scores = sample
        if sequence.params.max_tokens == 0:
            return choice.cut_short("length")
        error = sequence.matcher.error if sequence.matcher else None
        if error or token == NO_TOKEN:
            return choice.cut_short("error", error)
        if sequence.matcher:
            sequence.matcher.advance(token)
        self.scheduler.record(sequence, token)
        return choice.push(token, scores)

    def _emit(self, sequence: Sequence, delta: Delta) -> None:
        self._deltas.append(delta)
        if delta.finish_reason is None:
            return
        if not self._held.pop(sequence, None) and not self.encoder.withdraw(sequence):
            self.scheduler.remove(sequence)
        del self._unfinished[sequence.request_id][sequence]
        if not self._unfinished[sequence.request_id]:
            del self._unfinished[sequence.request_id]
