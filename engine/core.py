"""The engine: add requests, abort them, and step. Every choice that is added gets exactly one final delta."""

from array import array
from concurrent import futures
from functools import partial

from engine.checkpoints.hub import Progress
from engine.grammar.builder import is_constrained
from engine.grammar.token_filter import TokenFilters
from engine.kernels.interface import NO_TOKEN
from engine.loader.startup import load_model
from engine.outputs.choice import ChoiceStream
from engine.outputs.detokenizer import Detokenizer
from engine.outputs.thinking_budget import ThinkingBudget, plan_thinking
from engine.runner.decoder_runner import DecoderRunner
from engine.runner.encoder import Encoder
from engine.sampling.matchers import GrammarMatchers
from engine.sampling.sampler import Samples
from engine.scheduling.cache import CacheManager
from engine.scheduling.lora import LoraScheduler
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Chunk, Scores, Sequence
from engine.speculation.draft_model import DraftModelProposer
from engine.speculation.ngram import NgramProposer
from engine.speculation.speculator import Proposer, Speculator
from engine.types.config import EngineConfig
from engine.types.errors import InvalidRequest
from engine.types.messages import Delta, EngineRequest, TokenLogprobs
from engine.types.params import SamplingParams
from engine.types.speculation import Speculation

IDLE_SECONDS = 0.005  # that a step with nothing to run waits for a grammar


class Engine:
    """A loaded model with its running batch.

    It is for one thread at a time. After an exception from `step`, only `reset` makes it usable again. Nothing does
    for a split model, unless the exception was for Ctrl-C.
    """

    def __init__(self, config: EngineConfig, on_progress: Progress | None = None) -> None:
        self._config = config
        self._model = load_model(config, on_progress)
        self._runner = self._model.runner
        self._matchers = self._runner.sampler.matchers  # added here, and removed when the runner frees a sequence
        self._masks = self._runner.sampler.masks
        self._unfinished: dict[str, dict[Sequence, ChoiceStream]] = {}
        self.info = self._model.info
        self.followers = self._model.followers  # the other ranks, if the model is split
        self.grammars = GrammarMatchers(self._model.vocabulary, self.info.vocab_size, self.info.eos_token_ids)
        self._filters = TokenFilters(self._model.vocabulary, self.info.vocab_size)
        self.reset()

    def reset(self) -> None:
        """Forgets every request, without final deltas, and all that is cached."""
        runner, limits, settings = self._runner, self._runner.limits, self._config.speculative_config
        while self._unfinished:
            for sequence in self._unfinished.popitem()[1]:
                runner.free(sequence)
        cache = runner.new_cache_manager(caching=self._config.enable_prefix_caching)
        self.scheduler = Scheduler(cache, token_budget=limits.token_budget, max_sequences=limits.max_sequences)
        self.lora = LoraScheduler(self.scheduler, runner.lora if isinstance(runner, DecoderRunner) else None)
        self.encoder = Encoder(self._model.tower, runner.step_flops)
        self.speculator = self._speculator(Speculation.read(settings), cache) if settings else None
        # Sequences that wait for their grammar to compile, or for a sibling to score the prompt.
        self._held: dict[Sequence, ChoiceStream] = {}
        self._streams: dict[Sequence, ChoiceStream] = {}  # of all the unfinished requests' sequences
        self._deltas: list[Delta] = []
        self._in_flight: Samples | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished or self._deltas or self._in_flight)

    def add(self, request: EngineRequest) -> None:
        """Adds a request, or raises `InvalidRequest` and adds nothing.

        A grammar that can't be compiled is found out later, and ends the request's choices in an error.
        """
        params, prompt = self.info.resolve_params(request.prompt, request.params), request.prompt
        if request.id in self._unfinished:
            raise InvalidRequest(f"The request id {request.id} is in use.", "id")
        if request.lora and self.info.route != "own":
            raise InvalidRequest("The Transformers backend takes no LoRA adapters.", "lora_request")
        if not (sequences := self._sequences(request, params)):
            return
        if is_constrained(params.structured_outputs, prompt.reply):
            delivered = [sequence.tokens[sequence.prompt_length :] for sequence in sequences]
            matchers = self.grammars.start(params.structured_outputs, prompt.reply, delivered, request.owner)
            self._matchers.update(zip(sequences, matchers, strict=True))
        self._unfinished[request.id] = choices = self._choices(request, sequences)
        self._streams |= choices
        if prompt.media:
            self.encoder.add(request, sequences)
        else:
            self._held |= choices
        for sequence, choice in list(choices.items()):
            if ending := choice.replay():
                self._emit(sequence, ending)

    def abort(self, request_id: str) -> None:
        """Ends a request, unless it has ended already. Its final deltas come from the next step."""
        for sequence, choice in list(self._unfinished.get(request_id, {}).items()):
            self._emit(sequence, choice.cut_short("abort"))

    def step(self) -> list[Delta]:
        """Runs one step of the batch, and returns the deltas that are ready."""
        if self.followers is None:
            return self._step()
        with self.followers.step():
            return self._step()

    def _step(self) -> list[Delta]:
        chunks = self._schedule()
        samples = self._run(chunks) if chunks else None
        return self._update(samples)

    def _speculator(self, settings: Speculation, cache: CacheManager) -> Speculator:
        proposer: Proposer = NgramProposer(settings)
        if draft := self._model.draft:
            caching = self._config.enable_prefix_caching
            proposer = DraftModelProposer(draft, self._runner, self.info.eos_token_ids, caching=caching)
        return Speculator(settings, proposer, cache, self._model.cheap_rows)

    def _schedule(self) -> list[Chunk]:
        """Hands the scheduler the sequences that are ready, and returns its step, with any draft tokens."""
        if self.encoder.jobs:
            encoded = self.encoder.advance(self._without_a_slot())
            self._runner.embeddings |= encoded
            self._held |= {one: self._streams[one] for one in encoded}
        self._release_held()
        for sequence, reason in self.lora.advance().items():
            error = InvalidRequest(reason, "lora_request")
            self._emit(sequence, self._streams[sequence].cut_short("error", error))
        chunks = self.scheduler.schedule()
        if not chunks and (compiling := [self._matchers[one].compiled for one in self._held if one in self._matchers]):
            futures.wait(compiling, IDLE_SECONDS, futures.FIRST_COMPLETED)
        return self.speculator.extend(chunks, self._matchers) if self.speculator and chunks else chunks

    def _without_a_slot(self) -> list[Sequence]:
        """Returns the sequences that wait for a slot, with those that wait for an adapter if they'd fill the rest."""
        is_full = len(self.scheduler.running) + len(self.lora.waiting) >= self._runner.limits.max_sequences
        return [*self.scheduler.waiting, *(self.lora.waiting if is_full else ())]

    def _run(self, chunks: list[Chunk]) -> Samples:
        """Launches the forward pass and the sampling, without waiting for either."""
        self._runner.run(chunks)
        if self._in_flight and self._masks.look_back([chunk.sequence for chunk in chunks]):
            self._read_in_flight()
        return self._runner.sample(chunks)

    def _update(self, launched: Samples | None) -> list[Delta]:
        """Takes in sampled tokens, and returns their deltas.

        When steps overlap, the tokens are those of the step before, while the device works on this one.
        """
        self._read_in_flight()
        self._in_flight = launched
        if not self._model.overlaps:
            self._read_in_flight()
        deltas, self._deltas = self._deltas, []
        return deltas

    def _sequences(self, request: EngineRequest, params: SamplingParams) -> list[Sequence]:
        """Returns a sequence for each choice that hasn't ended, with the tokens that an earlier attempt delivered."""
        resume = request.resume or ((),) * params.n
        if len(resume) != params.n:
            raise InvalidRequest(f"resume must have an entry for each of the {params.n} choices.", "resume")
        for delivered in resume:
            self.info.check_ids("resume", delivered or ())
        prompt, media = array("i", request.prompt.token_ids), request.prompt.without_pixels().media
        new = partial(
            Sequence,
            prompt_length=len(prompt),
            max_length=len(prompt) + (params.max_tokens or 1),  # with max_tokens 0, one token is drawn and dropped
            cache_salt=f"{request.lora.digest if request.lora else ''}/{request.cache_salt}",
            lora=request.lora,
            group=request.group,
            media=media,
            low_priority=request.low_priority,
            owner=request.owner,
            priority=request.priority,
            token_filter=self._filters.get(params),
            bidirectional=request.prompt.bidirectional_groups,
            position_shift=request.prompt.position_shift,
        )
        return [new(request.id, i, params, prompt + array("i", ids)) for i, ids in enumerate(resume) if ids is not None]

    def _choices(self, request: EngineRequest, sequences: list[Sequence]) -> dict[Sequence, ChoiceStream]:
        """Returns each sequence's stream of deltas. If the prompt's logprobs are wanted, one scores it for all."""
        params, vocabulary = sequences[0].params, self._model.vocabulary
        scoring = [one for one in sequences if params.prompt_logprobs is not None and not one.generated]
        prompt_logprobs: list[TokenLogprobs] = []
        choices, plan = {}, plan_thinking(request.prompt, params, vocabulary)
        for one in sequences:
            detokenizer = Detokenizer(params, vocabulary, self.info.eos_token_ids, request.prompt.reply)
            scores = prompt_logprobs if one in scoring else None
            thinking = ThinkingBudget(one, plan, vocabulary) if plan else None
            choices[one] = ChoiceStream(one, detokenizer, vocabulary, scores, thinking)
        if scoring:
            scoring[0].unscored = range(scoring[0].prompt_length - 1)
            choices[scoring[0]].score_prompt(Scores(0.0, 0, [], []))  # nothing predicts the first token
        return choices

    def _release_held(self) -> None:
        """Moves held sequences to the scheduler once they can run, and ends those whose grammar failed to compile."""
        for sequence, choice in list(self._held.items()):
            if (matcher := self._matchers.get(sequence)) and not matcher.compiled.done():
                continue
            if matcher and matcher.error:
                self._emit(sequence, choice.cut_short("error", matcher.error))
            elif sequence.unscored or not choice.awaits_prompt_logprobs:
                del self._held[sequence]
                self.lora.add(sequence)

    def _read_in_flight(self) -> None:
        """Waits for the step that is in flight, if one is, and turns its samples into deltas."""
        samples, self._in_flight = self._in_flight, None
        if samples is None:
            return
        for sequence, scores in samples.read_prompts():
            if choice := self._streams.get(sequence):  # it may have ended while the step was in flight
                choice.score_prompt(scores)
        for sequence, token, logprobs in self.speculator.confirm(samples.read()) if self.speculator else samples.read():
            if choice := self._streams.get(sequence):
                self._emit(sequence, self._accept(sequence, token, logprobs, choice))

    def _accept(self, sequence: Sequence, token: int, scores: Scores | None, choice: ChoiceStream) -> Delta:
        """Gives a sampled token to the grammar, the scheduler and the stream, and returns its delta."""
        if sequence.params.max_tokens == 0:
            return choice.cut_short("length")
        matcher = self._matchers.get(sequence)
        error = matcher.error if matcher else None
        if error or token == NO_TOKEN:
            return choice.cut_short("error", error or self._masks.dead_end(sequence))
        if matcher:
            matcher.advance(token)
        self.scheduler.record(sequence, token)
        return choice.push(token, scores)

    def _emit(self, sequence: Sequence, delta: Delta) -> None:
        """Queues a delta. A final one also removes its sequence from wherever it is, and frees what was kept for it."""
        self._deltas.append(delta)
        if delta.finish_reason is None:
            return
        if not self._held.pop(sequence, None) and not self.encoder.withdraw(sequence):
            self.lora.remove(sequence)
        self._runner.free(sequence)
        del self._unfinished[sequence.request_id][sequence], self._streams[sequence]
        if not self._unfinished[sequence.request_id]:
            del self._unfinished[sequence.request_id]
