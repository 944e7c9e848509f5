"""A real `strata serve` on a free loopback port, and the official clients for it."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import httpx
import psutil

from tests.support.stopping import OWN_GROUP

ROOT = Path(__file__).parents[2]
TEMPLATES = ROOT / "tests" / "server" / "templates"
FIRE = "non-finite logits at position"


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        # Windows soon gives its id to another, which only `is_running` notices.
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def user(content):
    return [{"role": "user", "content": content}]


class Served:
    """With no `model`, it serves the puppet."""

    def __init__(
        self, *flags, model=None, template=None, env=None, wait=True, puppet="tests.support.puppet"
    ):
        command = ["strata", "serve", f"--model={model}"] if model else [puppet, "serve"]
        command += [f"--chat-template={TEMPLATES / template}.jinja"] if template else []
        self._log = tempfile.NamedTemporaryFile(delete=False)  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-m", *command, "--port=0", "--slots=1", *flags],  # the last counts
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
            stderr=self._log,
            creationflags=OWN_GROUP,
        )
        if wait:
            try:
                self.url = wait_for(self._url, 300)
            except BaseException:
                self.__exit__()
                raise
            self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for client in ("http", "openai", "anthropic"):
            if client in vars(self):
                vars(self)[client].close()
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.process.kill()
        self.process.wait()
        log = self.log
        self._log.close()
        with suppress(PermissionError):  # on Windows, while an engine that is ending holds it
            Path(self._log.name).unlink()
        assert "Traceback" not in log, log[log.index("Traceback") :][:4000]

    @property
    def log(self):
        return Path(self._log.name).read_text("utf-8", "replace")

    @cached_property
    def openai(self):
        import openai

        client = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", http_client=client)

    @cached_property
    def anthropic(self):
        import anthropic

        client = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=self.url, api_key="none", http_client=client)

    def chat(self, messages, **fields):
        messages = user(messages) if isinstance(messages, str) else messages
        return self.openai.chat.completions.create(model="any", messages=messages, **fields)

    def message(self, messages, max_tokens=1000, **fields):
        messages = user(messages) if isinstance(messages, str) else messages
        return self.anthropic.messages.create(
            model="any", messages=messages, max_tokens=max_tokens, **fields
        )

    def post(self, content, path="/v1/chat/completions", headers=None, **fields):
        body = {"messages": user(content) if isinstance(content, str) else content} | fields
        return self.http.post(path, json=body, headers=headers)

    def metric(self, name):
        """Summed over its labels."""
        pattern = rf"^strata_{name}(?:{{.*}})? (\S+)$"
        return sum(map(float, re.findall(pattern, self.http.get("/metrics").text, re.MULTILINE)))

    def engines(self):
        """Oldest first."""
        children = psutil.Process(self.process.pid).children()
        return sorted((each for each in children if not is_gone(each)), key=lambda each: each.pid)

    def _url(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"serving .* at (http://\S+)\n", self.log)
        return found and found[1]


def frames(response):
    """The data of each server-sent event."""
    data = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    return [each if each == "[DONE]" else json.loads(each) for each in data]
