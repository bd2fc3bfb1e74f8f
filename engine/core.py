"""The engine: add requests, abort them, and step. Every choice that is added gets exactly one final delta."""

from array import array

from engine.config import EngineConfig
from engine.errors import InvalidRequest
from engine.execution.encoder import Encoder
from engine.hub import Progress
from engine.kernels.interface import BLOCK_SIZE, NO_TOKEN
from engine.messages import Delta, Logprob, Request, TokenLogprobs
from engine.outputs.answer import Answer, Piece
from engine.sampling.sampler import Sample, Samples, Scores
from engine.scheduling.blocks import BlockPool
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence
from engine.startup import load_model

NO_FINITE_LOGITS = "No token could be drawn: the model's output isn't finite, or every token is forbidden."


class Engine:
    """For one thread at a time. After an exception from `step`, only `reset` makes it usable again."""

    def __init__(self, config: EngineConfig, on_progress: Progress | None = None) -> None:
        self._config = config
        self._model = load_model(config, on_progress)
        self.info = self._model.info
        self.reset()

    def reset(self) -> None:
        """Forget every request, without final deltas, and all that is cached."""
        pool = BlockPool(self._model.runner.blocks, BLOCK_SIZE, caching=self._config.enable_prefix_caching)
        limits = self._model.runner.limits
        self.scheduler = Scheduler(pool, token_budget=limits.token_budget, max_sequences=limits.max_sequences)
        self.encoder = Encoder(self._model.tower, self._model.runner.step_flops)
        self._unfinished: dict[str, dict[Sequence, Answer]] = {}
        self._deltas: list[Delta] = []
        self._in_flight: Samples | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished or self._deltas or self._in_flight)

    def add(self, request: Request) -> None:
        """Raises `InvalidRequest`, and then nothing was added."""
        params = self.info.admit(request.prompt, request.params)
        resume = request.resume or ((),) * params.n
        if request.id in self._unfinished:
            raise InvalidRequest(f"The request id {request.id} is in use.", "id")
        if len(resume) != params.n:
            raise InvalidRequest(f"resume must have an entry for each of the {params.n} choices.", "resume")
        for delivered in resume:
            self.info.check_ids("resume", delivered or ())
        assert params.max_tokens is not None
        prompt, media = array("i", request.prompt.token_ids), request.prompt.outline().media
        shared = (len(prompt), len(prompt) + params.max_tokens, request.cache_salt, request.group, media)
        sequences = [
            Sequence(request.id, index, params, prompt + array("i", delivered), *shared, request.patient)
            for index, delivered in enumerate(resume)
            if delivered is not None
        ]
        if media and sequences:
            self.encoder.add(request, sequences)
        for sequence in sequences:
            self._start(sequence)

    def abort(self, request_id: str) -> None:
        """The final deltas come from the next step. A request that has ended is left alone."""
        for sequence, answer in list(self._unfinished.get(request_id, {}).items()):
            self._emit(sequence, answer.length, (), answer.cut_short("abort"))

    def step(self) -> list[Delta]:
        if self.encoder.jobs and self._may_encode():
            for sequence in self.encoder.advance():
                self.scheduler.add(sequence)
        chunks = self.scheduler.schedule()
        ready = self._model.runner.launch(chunks) if chunks else None
        if self._model.overlaps:  # read the step before this one, while the device works on this one
            ready, self._in_flight = self._in_flight, ready
        for sample in ready.read() if ready else ():
            self._accept(sample)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _may_encode(self) -> bool:
        """Features that wait for a place take memory, so until they have one, only more urgent ones are made."""
        waiting = [sequence.patient for sequence in self.scheduler.waiting if sequence.media]
        return not waiting or (all(waiting) and any(not job.sequences[0].patient for job in self.encoder.jobs.values()))

    def _start(self, sequence: Sequence) -> None:
        answer = Answer(sequence.params, self._model.vocabulary, self.info.eos_token_ids)
        self._unfinished.setdefault(sequence.request_id, {})[sequence] = answer
        if not sequence.media:
            self.scheduler.add(sequence)
        for token in sequence.tokens[sequence.prompt_length :]:
            if (piece := answer.push(token)).finish_reason:
                self._emit(sequence, answer.length, (), piece._replace(text=""))
                break

    def _accept(self, sample: Sample) -> None:
        sequence, token, scores = sample
        if (answer := self._unfinished.get(sequence.request_id, {}).get(sequence)) is None:
            return  # it ended while this step was in flight
        offset = answer.length
        if token == NO_TOKEN:
            self._emit(sequence, offset, (), answer.cut_short("error"))
            return
        self.scheduler.record(sequence, token)
        logprobs = (self._describe(token, scores, sequence.params.logprobs or 0),) if scores else ()
        self._emit(sequence, offset, (token,), answer.push(token), logprobs)

    def _emit(
        self,
        sequence: Sequence,
        offset: int,
        tokens: tuple[int, ...],
        piece: Piece,
        logprobs: tuple[TokenLogprobs, ...] = (),
    ) -> None:
        request_id, (text, reason, stop) = sequence.request_id, piece
        cached, error = sequence.cached_tokens or 0, NO_FINITE_LOGITS if reason == "error" else None
        self._deltas.append(
            Delta(request_id, sequence.index, offset, tokens, text, logprobs, reason, stop, cached, error)
        )
        if reason is not None:
            if not self.encoder.withdraw(sequence):
                self.scheduler.remove(sequence)
            del self._unfinished[request_id][sequence]
            if not self._unfinished[request_id]:
                del self._unfinished[request_id]

    def _describe(self, token: int, scores: Scores, count: int) -> TokenLogprobs:
        spell = self._model.vocabulary.spell
        ranked = enumerate(zip(scores.top_tokens[:count], scores.top_logprobs, strict=False), start=1)
        top = tuple(Logprob(other, logprob, rank, spell(other)) for rank, (other, logprob) in ranked)
        return TokenLogprobs(Logprob(token, scores.logprob, scores.rank, spell(token)), top)
