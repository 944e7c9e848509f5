"""What each agent must be told to use a server. Each setting adds to the user's own."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from strata.encoding import as_text
from strata.errors import InputError
from strata.tools.launch.server import Server

KEY_VARIABLE = "STRATA_API_KEY"
_TIERS = ("FABLE", "OPUS", "SONNET", "HAIKU")


@dataclass(frozen=True)
class File:
    """Stands for the path of a file with this text."""

    name: str
    text: str


@dataclass(frozen=True)
class Setup:
    arguments: Sequence[str | File] = ()
    variables: Mapping[str, str | File] = field(default_factory=dict)
    key_variables: Sequence[str] = (KEY_VARIABLE,)
    """The key is in no argument and no file."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Flags by which the agent would lose the server, and what to do instead."""


@dataclass(frozen=True)
class Agent:
    setup: Callable[[Server], Setup]
    install: str
    least_context: int
    """Under this, its own prompt and reserves leave next to no room for work."""


def _codex(server: Server) -> Setup:
    settings = {
        "model": server.model,
        "review_model": server.model,
        "model_provider": "strata",
        "model_providers.strata.name": "Strata",
        "model_providers.strata.base_url": f"{server.url}/v1",
        "model_providers.strata.wire_api": "responses",
        "model_providers.strata.env_key": KEY_VARIABLE,
        "model_context_window": server.context,
        "model_auto_compact_token_limit": server.context - server.reply_tokens,
    }
    pairs = [("-c", f"{name}={json.dumps(value)}") for name, value in settings.items()]
    return Setup([word for pair in pairs for word in pair])


def _claude(server: Server) -> Setup:
    # It takes a fine-tune that is named after one of its own models for that, context and all.
    is_namesake = any(word in server.model.upper() for word in ("CLAUDE", *_TIERS))
    model = "strata" if is_namesake else server.model
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in _TIERS]
    clouds = [f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")]
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": "",
        **dict.fromkeys(["ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", *tiers], model),
        **dict.fromkeys(clouds, "0"),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.reply_tokens),
    }
    # `env` in the user's settings would win over the environment, but not over `--settings`.
    # So that file repeats all, and blanks any token in favour of a command that prints our key.
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    helper = join([sys.executable, "-I", "-c", f"import os; print(os.environ['{KEY_VARIABLE}'])"])
    settings = {"env": variables | {"ANTHROPIC_AUTH_TOKEN": ""}, "apiKeyHelper": helper}
    arguments: list[str | File] = ["--settings", _json_file("claude.json", settings)]
    refused = {"--settings": "put those settings in .claude/settings.local.json"}  # the last wins
    return Setup(arguments, variables, [KEY_VARIABLE, "ANTHROPIC_AUTH_TOKEN"], refused)


def _opencode(server: Server) -> Setup:
    limit = {"context": server.context, "output": server.reply_tokens}
    provider = {
        "name": "Strata",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}"},
        "models": {server.model: {"name": server.model, "limit": limit}},
    }
    model = f"strata/{server.model}"
    config = {"provider": {"strata": provider}, "model": model, "small_model": model}
    variable = "OPENCODE_CONFIG_CONTENT"
    return Setup(variables={variable: json.dumps(_merged(_own_settings(variable), config))})


def _qwen(server: Server) -> Setup:
    # It keeps 33,000 tokens of a window free, but only 15% of one that is no larger than that.
    window = server.context if server.context > 61_000 else min(server.context, 33_000)
    defaults = {"model": {"generationConfig": {"contextWindowSize": window}}}
    variable = "QWEN_CODE_SYSTEM_DEFAULTS_PATH"
    own = _own_settings(variable, is_path=True)
    return Setup(
        ["--auth-type=openai", f"--model={server.model}", f"--openai-base-url={server.url}/v1"],
        {
            variable: _json_file("qwen.json", _merged(own, defaults)),
            "QWEN_CODE_MAX_OUTPUT_TOKENS": str(server.reply_tokens),
            "QWEN_STREAM_MAX_LIFETIME_MS": "0",  # else 15 minutes, time in the queue included
        },
        ["OPENAI_API_KEY"],
    )


def _pi(server: Server) -> Setup:
    model = {
        "id": server.model,
        "name": server.model,
        "reasoning": True,
        "input": ["text"],
        "cost": dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0),
        "contextWindow": server.context,
        "maxTokens": server.reply_tokens,
    }
    provider = {"baseUrl": f"{server.url}/v1", "apiKey": KEY_VARIABLE, "api": "openai-completions"}
    provided = json.dumps(provider | {"models": [model]}, indent=2)
    extension = File("pi.js", f'export default (pi) => pi.registerProvider("strata", {provided});')
    return Setup(["--extension", extension, "--model", f"strata/{server.model}"])


def _aider(server: Server) -> Setup:
    model = f"openai/{server.model}"
    card = {
        "litellm_provider": "openai",
        "mode": "chat",
        "max_input_tokens": server.context - server.reply_tokens,
        "max_output_tokens": server.reply_tokens,
        "input_cost_per_token": 0,
        "output_cost_per_token": 0,
    }
    arguments: list[str | File] = [
        *(f"--{role}={model}" for role in ("model", "weak-model", "editor-model")),
        f"--openai-api-base={server.url}/v1",
        *("--model-metadata-file", _json_file("aider.json", {model: card})),
    ]
    # A project's .env would replace OPENAI_API_KEY.
    return Setup(arguments, key_variables=["AIDER_OPENAI_API_KEY"])


def _own_settings(variable: str, *, is_path: bool = False) -> object:
    """What the user has in a variable that we must set."""
    if not (value := os.environ.get(variable)):
        return {}
    try:
        return {**json.loads(as_text(Path(value).read_bytes()).read() if is_path else value)}
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{variable} must give a JSON object, with no comments: {error}") from None


def _merged(own: object, ours: object) -> object:
    if not (isinstance(own, dict) and isinstance(ours, dict)):
        return ours
    return own | {name: _merged(own.get(name), value) for name, value in ours.items()}


def _json_file(name: str, value: object) -> File:
    return File(name, json.dumps(value, indent=2))


AGENTS = {
    "codex": Agent(_codex, "npm install -g @openai/codex", 24_000),
    "claude": Agent(_claude, "npm install -g @anthropic-ai/claude-code", 48_000),
    "opencode": Agent(_opencode, "npm install -g opencode-ai", 24_000),
    "qwen": Agent(_qwen, "npm install -g @qwen-code/qwen-code", 32_000),
    "pi": Agent(_pi, "npm install -g @mariozechner/pi-coding-agent", 40_000),
    "aider": Agent(_aider, "pipx install aider-chat", 8_000),
}
"""By the name of its command."""
