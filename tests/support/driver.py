"""Steps an engine, scripted or real, and keeps each request's events."""

from dataclasses import dataclass, field

from strata.core.request import Done, Failed, Request, Reused, Token


@dataclass
class Result:
    """One request's events."""

    tokens: list = field(default_factory=list)
    reused: int | None = None
    end: Done | Failed | None = None
    events: list = field(default_factory=list)

    def add(self, event):
        assert self.end is None, "an event came after the closing one"
        self.events.append(event)
        if isinstance(event, Token):
            self.tokens.append(event.id)
        elif isinstance(event, Reused):
            self.reused = event.count
        elif isinstance(event, Done | Failed):
            self.end = event


class Driver:
    """Runs any engine, and sorts its events by request."""

    def __init__(self, engine):
        self.engine, self.model = engine, engine.model
        self.results = []

    def submit(self, tokens, max_new=12, **fields):
        request = tokens if isinstance(tokens, Request) else None
        request = request or Request(tokens=tokens, max_new=max_new, **fields)
        self.engine.submit(len(self.results), request)
        self.results.append(Result())
        return self.results[-1]

    def step(self):
        for key, event in self.engine.step():
            self.results[key].add(event)

    def until(self, condition):
        while not condition():
            assert self.engine.busy
            self.step()

    def finish(self):
        self.until(lambda: not self.engine.busy)

    def run(self, tokens, max_new=12, **fields):
        result = self.submit(tokens, max_new, **fields)
        self.until(lambda: result.end)
        return result
