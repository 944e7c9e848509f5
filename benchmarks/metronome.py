"""`strata serve` over a stand-in engine that sends `RATE` tokens a second, at any length.

A model slows down as its reply grows, which would blur what the server itself spends on a token.
"""

import os
import sys
import time

from strata.core.request import Done, Token
from strata.engine.lines import Generate, Info, Pong, Ready, format_output, parse_command
from tests.support import puppet
from tests.support.scripted import TOKENIZER

WORDS = TOKENIZER.encode("words ")


def write(slot, output):
    sys.stdout.write(format_output(slot, output) + "\n")
    sys.stdout.flush()


def engine():
    write(None, Info({"slots": "1"}))
    write(None, Ready(2**20))
    for command in map(parse_command, sys.stdin):
        if isinstance(command, Generate):
            for index in range(command.request.max_new):
                time.sleep(1 / int(os.environ["RATE"]))
                write(command.slot, Token(WORDS[index % len(WORDS)]))
            write(command.slot, Done(cause="max_tokens"))
        elif command == "PING":
            write(None, Pong())


if __name__ == "__main__":
    if sys.argv[1] == "engine":
        engine()
    else:
        puppet.main("benchmarks.metronome")
