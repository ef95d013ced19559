"""What `LLM`, the server and batch jobs share: make requests, submit them, and step. Internal."""

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Protocol, TypeVar

from ...backends.checkpoint import Progress, no_progress
from ...backends.contract import MAX_ROWS
from ...refimpl.arithmetic import Floats
from ...refimpl.errors import Error
from ...refimpl.kv import chain
from .loading import SEQUENCES, Loaded
from .params import SamplingParams
from .prompts import Prompt, Prompts
from .request import Request
from .results import Chunk

JOBS_AHEAD = 2 * SEQUENCES  # so that a sequence that comes free always finds a request waiting
_SCORING_SEQUENCE = SEQUENCES  # the scheduler has those below it


class Job(Protocol):
    """Anything that is finished once its requests are. It may have none."""

    @property
    def requests(self) -> Sequence[Request]: ...


AnyJob = TypeVar("AnyJob", bound=Job)


class Engine:
    """Threads may share one. Whoever is waiting for a token runs the next step, for everyone."""

    def __init__(self, loaded: Loaded, progress: Progress = no_progress) -> None:
        self._loaded, self.files, self.context = loaded, loaded.files, loaded.target.plan.context
        self.prompts = Prompts(self.files, self.context)
        self.scheduler = loaded.scheduler(range(SEQUENCES), progress=progress)
        self._stepping, self._scoring = threading.Lock(), threading.Lock()

    def request(
        self,
        ids: list[int],
        params: SamplingParams | None,
        prediction: Prompt | None = None,
        *,
        stream: int = 0,
        score_prompt: bool = False,
    ) -> Request:
        """A checked request, not yet submitted. `ids` come from `prompts`."""
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise Error(f"params must be a SamplingParams, not {type(params).__name__}")
        if not ids:
            raise Error("the prompt is empty, and this model has no BOS token to start from: give some text")
        self.prompts.check_length(ids)
        self.prompts.checked(params.logit_bias or ())
        expected = () if prediction is None else self.prompts.prediction_ids(prediction)
        return Request(ids, params, self.files, self.context, expected, stream, score_prompt)

    def submit(self, requests: Iterable[Request]) -> None:
        """Does not wait for a step that is under way."""
        self.scheduler.waiting.extend(requests)

    def step(self) -> None:
        with self._stepping:
            self._step()

    def as_finished(self, jobs: Iterable[AnyJob]) -> Iterator[AnyJob]:
        """Each job as it finishes. `jobs` is read only a little ahead. Closing the iterator cancels them."""
        jobs = iter(jobs)
        active: list[AnyJob] = []
        try:
            while True:
                for job in islice(jobs, JOBS_AHEAD - len(active)):
                    active.append(job)
                    self.submit(job.requests)
                if not active:
                    return
                with self._stepping:
                    while (finished := _first_finished(active)) is None:
                        self._step()
                yield active.pop(finished)
        finally:
            for job in active:
                for request in job.requests:
                    request.cancel()

    def chunks(self, request: Request) -> Iterator[Chunk]:
        """A submitted request's chunks. Closing the iterator cancels it."""
        try:
            while True:
                with self._stepping:
                    if not request.chunks and not request.done:
                        self._step()
                    done = request.done
                while request.chunks:
                    yield request.chunks.popleft()
                if done:
                    break
        finally:
            request.cancel()
        if request.error:
            raise request.error

    def logits(self, ids: Sequence[int], first: int) -> Iterator[Floats]:
        """The logits from position `first` on, a step's rows at a time."""
        self.prompts.check_length(ids)
        model = self._loaded.target
        with self._scoring:
            try:
                for start in range(0, len(ids), MAX_ROWS):
                    tokens = ids[start : start + MAX_ROWS]
                    with self._stepping:
                        outputs = model.step(chain(tokens, _SCORING_SEQUENCE, start + len(tokens) - first))
                        model.cache.commit(_SCORING_SEQUENCE, range(len(tokens)))
                        logits = outputs.logits.copy()
                    yield logits
            finally:
                with self._stepping:
                    model.cache.truncate(_SCORING_SEQUENCE, 0)

    def _step(self) -> None:
        self.scheduler.step()
        try:
            if self._loaded.ngrams and self.scheduler.idle:
                self._loaded.ngrams.save()
        except Error as reason:  # the answer is worth more than the cache
            logging.getLogger("tritspec").warning("%s", reason)


def _first_finished(jobs: Sequence[Job]) -> int | None:
    return next((i for i, job in enumerate(jobs) if all(request.done for request in job.requests)), None)
