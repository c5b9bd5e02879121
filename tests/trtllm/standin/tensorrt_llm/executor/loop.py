"""The executor's loop, which serves one request at a time here, and the ways in which it dies."""

import os
from concurrent.futures import Future, ThreadPoolExecutor

from tensorrt_llm.strict import LINE


class RequestError(RuntimeError):
    pass


class EngineDeadError(RuntimeError):
    pass


class Loop:
    def __init__(self, in_driver):
        self.in_driver = in_driver
        """The model runs in the caller's own process, which is not how a server runs it."""
        self.cause_of_death = None
        self.active = {}
        """The settings of each request in the batch. A request leaves it when its result is read."""
        self._thread = ThreadPoolExecutor(1)

    def submit(self, params, work):
        if self.cause_of_death is not None and LINE == "1.2":
            return Future()  # nothing is left to answer it
        if self.cause_of_death is not None:
            raise EngineDeadError(self.cause_of_death)
        future = self._thread.submit(work)
        self.active[future] = params
        if str(params.max_tokens) == os.environ.get("STANDIN_DIES_AT_LENGTH"):
            self.cause_of_death = "an illegal memory access was encountered"
        return future

    def result(self, future):
        try:
            answer = future.result()
        except Exception as error:
            raise RequestError(str(error)) from None
        finally:
            self.active.pop(future, None)
        if self.cause_of_death is not None:
            # The requests in the batch fail as if each had been refused.
            raise RequestError(self.cause_of_death)
        return answer

    def shutdown(self):
        self._thread.shutdown()
