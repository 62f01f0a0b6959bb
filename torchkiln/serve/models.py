"""A served module, and the thread on which its requests share steps and batches."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from starlette.requests import Request

from torchkiln.common.errors import KilnError, did_you_mean
from torchkiln.runtime.generation.decode_loop import Token
from torchkiln.runtime.generation.scheduler import Job
from torchkiln.runtime.module import Module, engine_of, generator_of, runner_of
from torchkiln.runtime.tasks.batching import Item
from torchkiln.serve.protocol import Refusal

_T = TypeVar("_T")
_ITEMS_AT_ONCE = 256  # A client who leaves wastes at most so many.


class Model:
    def __init__(self, name: str, module: Module) -> None:
        self.name, self.module, self.created = name, module, int(time.time())
        metadata = engine_of(module).archive.metadata
        self.generation, self.task = metadata.generation, metadata.task
        self._thread = ThreadPoolExecutor(1, f"kiln-{name}")
        self._worker: asyncio.Future[None] | None = None
        self._jobs: dict[Job, asyncio.Event] = {}
        self._streamed: set[Job] = set()  # The others' readers wake only at the end.
        self._waiting: dict[asyncio.Future[np.ndarray], Sequence[Item]] = {}
        # Decoded audio is far larger than its file, so only what can run is decoded.
        self.listening = asyncio.Semaphore(2 * self.generation.batch if self.generation else 1)

    async def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    def _keep_running(self, work: Callable[[], Any]) -> None:
        if self._worker is None or self._worker.done():
            self._worker = asyncio.ensure_future(work())

    async def rows(self, items: Sequence[Item]) -> np.ndarray:
        """Embeds or classifies prepared items, in batches with those of other requests."""
        found = []
        for first in range(0, len(items), _ITEMS_AT_ONCE):
            result = asyncio.get_running_loop().create_future()
            self._waiting[result] = items[first : first + _ITEMS_AT_ONCE]
            self._keep_running(self._run_batches)
            try:
                found.append(await result)
            finally:
                self._waiting.pop(result, None)
        return np.concatenate(found)

    async def _run_batches(self) -> None:
        assert self.task
        batcher = runner_of(self.module, self.task.name).batcher
        while self._waiting:
            counts = np.cumsum([len(x) for x in self._waiting.values()])
            results = list(self._waiting)[: np.searchsorted(counts, _ITEMS_AT_ONCE, "right")]
            parts = [self._waiting.pop(x) for x in results]
            outcomes = await self.call(_apart_on_failure, batcher.run, parts)
            for result, outcome in zip(results, outcomes):
                if not result.done():
                    settle = (
                        result.set_exception
                        if isinstance(outcome, Exception)
                        else result.set_result
                    )
                    settle(outcome)

    @contextlib.contextmanager
    def decoding(
        self, jobs: Sequence[Job], *, streams: bool
    ) -> Iterator[AsyncIterator[tuple[int, Token | None]]]:
        """Runs the jobs within the block. Gives each token with its job's number, then None."""
        changed, scheduler = asyncio.Event(), generator_of(self.module).scheduler
        for job in jobs:
            self._jobs[job] = changed
            self._streamed.update([job] if streams else [])
            scheduler.join(job, to_the_end=True)
        self._keep_running(self._run_steps)
        try:
            yield _tokens_of(jobs, changed)
        finally:
            for job in jobs:
                job.interrupt()
                del self._jobs[job]
                self._streamed.discard(job)

    async def _run_steps(self) -> None:
        loop = asyncio.get_running_loop()
        while not all(job.has_ended for job in self._jobs):
            try:
                await self.call(self._step_until_idle, loop)
            except Exception:
                for job in self._jobs:
                    job.interrupt()
            for changed in self._jobs.values():
                changed.set()

    def _step_until_idle(self, loop: asyncio.AbstractEventLoop) -> None:
        scheduler = generator_of(self.module).scheduler
        while stepped := scheduler.step():
            if news := [job for job in stepped if job in self._streamed or job.has_ended]:
                loop.call_soon_threadsafe(self._wake, news)

    def _wake(self, jobs: Sequence[Job]) -> None:
        for changed in filter(None, map(self._jobs.get, jobs)):
            changed.set()


async def _tokens_of(
    jobs: Sequence[Job], changed: asyncio.Event
) -> AsyncIterator[tuple[int, Token | None]]:
    running = dict(enumerate(jobs))
    while running:
        await changed.wait()
        changed.clear()
        for number, job in list(running.items()):
            has_ended = job.has_ended  # Read first, since the model's thread adds tokens meanwhile.
            for token in job.tokens[job.read :]:
                job.read += 1
                yield number, token
            if job.failure:
                raise job.failure
            if has_ended:
                del running[number]
                yield number, None


def _apart_on_failure(
    run: Callable[[Sequence[Item]], np.ndarray], parts: list[Sequence[Item]]
) -> list[Any]:
    """Returns each part's rows or its exception. One request's fault must not fail the others."""
    try:
        rows = run([item for part in parts for item in part])
    except Exception as error:
        return [_apart_on_failure(run, [x])[0] for x in parts] if parts[1:] else [error]
    return np.split(rows, np.cumsum([len(x) for x in parts[:-1]], dtype=int))


def model_named(request: Request, name: str) -> Model:
    models = request.app.state.models
    if name not in models:
        message = f"there is no model '{name[:100]}'. {did_you_mean(name[:100], models)}"
        raise Refusal(message, 404, param="model", code="model_not_found")
    return models[name]


def wrong_kind(model: Model, wanted: str) -> KilnError:
    return Refusal(f"the model '{model.name}' does not {wanted}.", param="model")
