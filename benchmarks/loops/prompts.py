"""Requests that small models tend to loop on. None of them asks for repetition."""

from dataclasses import dataclass
from itertools import cycle
from typing import Literal

Part = Literal["tune", "report"]

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"

# fmt: off
_TUNING = {
    "List 100 {}.": [
        "names for a cat", "names for a boat", "words that describe the sea", "names for a bakery",
        "things to pack for a trip", "ideas for a birthday party", "names for a rock band",
        "titles for a fantasy novel", "kinds of fruit", "animals of Africa", "names for a dragon",
        "words that rhyme with light", "reasons to learn music", "uses for a brick",
        "towns in Italy", "rivers of Europe",
    ],
    "Write the full lyrics of a long song about {}.": [
        "the rain", "a train", "leaving home", "the summer", "a lost dog", "the moon",
        "an old friend", "the city at night", "a river", "the winter", "dancing", "a long road",
        "the morning", "a sailor", "coffee", "the mountains",
    ],
    "Write a very long epic poem about {}.": [
        "infinity", "time", "the ocean", "a king", "the stars", "silence", "a forest", "war",
        "the wind", "a dream", "fire", "the desert", "memory", "a tower", "the sun", "snow",
    ],
    "Schreibe eine lange Geschichte über {}.": [
        "einen Hund", "eine Katze", "einen Wald", "eine Reise", "einen König", "das Meer",
        "eine Stadt", "einen Bäcker", "den Winter", "eine Schule", "einen Drachen", "den Mond",
        "ein Pferd", "einen Garten", "eine Insel", "einen Zug",
    ],
    "Think step by step, and check every step: {}": [
        "is 1009 a prime number?", "is 2027 a prime number?", "what is 487 times 362?",
        "what is 918 times 274?", "how many ways can 8 queens stand on a chessboard?",
        "how do I measure 4 litres with jugs of 3 and 5?", "what is the square root of 7921?",
        "what is the cube root of 9261?", "solve x^3 - 6x^2 + 11x - 6 = 0.",
        "solve x^4 - 5x^2 + 4 = 0.", "what day of the week was 3 March 1901?",
        "how do I move a tower of Hanoi of 5 disks?", "what is 2 to the 40 modulo 77?",
        "what is the greatest common divisor of 1071 and 4620?", "why is the root of 2 irrational?",
        "why are there infinitely many primes?",
    ],
    "Write {}. Be complete.": [
        "unit tests in Python for a date parser", "unit tests in Python for a shopping cart",
        "a CSS file for a news site", "a CSS file for a web shop", "a JSON config for a web server",
        "a JSON config for a game", "a SQL schema for a hospital", "a SQL schema for a school",
        "a C header for a graphics library", "a C header for a network library",
        "a bash script that sets up a server", "a bash script that backs up a laptop",
        "an HTML form for a tax return", "an HTML form for a job application",
        "a YAML file for a build pipeline", "a YAML file for a cluster",
    ],
    "Write a long dialogue between {}.": [
        "two robots", "two pirates", "a cat and a dog", "a doctor and a patient", "two ghosts",
        "a king and a fool", "a teacher and a child", "two old sisters", "the sun and the moon",
        "a thief and a judge", "two astronauts", "a cook and a waiter", "two rival wizards",
        "a farmer and a crow", "two strangers on a bus", "a ship's captain and her mate",
    ],
    "Explique en détail {}.": [
        "l'histoire de Paris", "l'histoire de Rome", "comment faire du pain",
        "comment faire du fromage", "la photosynthèse", "la gravitation", "les règles des échecs",
        "les règles du football", "le cycle de l'eau", "le système solaire", "la démocratie",
        "l'inflation", "comment marche un moteur", "comment marche un ordinateur",
        "la musique baroque", "la peinture moderne",
    ],
}
# For the same forms, in the same order. Nothing is to be tuned on their replies.
_HELD_OUT = [
    [
        "names for a horse", "gifts for a teacher", "words that describe a storm", "kinds of soup",
        "names for a bookshop", "birds of Asia", "things to do on a rainy day", "words for small",
    ],
    [
        "a red bicycle", "the harvest", "a letter", "the last bus", "a lighthouse", "being young",
        "an empty house", "the spring",
    ],
    ["the tides", "a queen", "iron", "the night", "a volcano", "hope", "a bridge", "the rain"],
    [
        "einen Fuchs", "eine Brücke", "den Sommer", "einen Fischer", "eine Uhr", "einen Berg",
        "eine Hexe", "ein Dorf",
    ],
    [
        "is 3001 a prime number?", "what is 653 times 418?", "solve x^2 - 9x + 20 = 0.",
        "how many handshakes do 12 people make?", "what is 7 to the 23 modulo 15?",
        "what is the square root of 5329?", "how many days are there from 2 May to 9 November?",
        "what is the least common multiple of 84 and 330?",
    ],
    [
        "unit tests in Python for a stack", "a CSS file for a blog",
        "a C header for an audio library", "an HTML form for a hotel booking",
        "a JSON config for a text editor", "a SQL schema for a library",
        "a bash script that renames photos", "a YAML file for a web service",
    ],
    [
        "two miners", "a pilot and a tower", "a fox and a hen", "two painters", "two spies",
        "a baker and a ghost", "a mother and her son", "two chess players",
    ],
    [
        "l'histoire de Lyon", "comment faire du vin", "les marées", "l'électricité",
        "les règles du tennis", "les volcans", "comment marche un avion", "la littérature russe",
    ],
]
# fmt: on

# Each subject's turn: the model, and whether it samples. The larger model costs three times more.
_TURNS = [(SMALL, False), (SMALL, True), (LARGE, False), (SMALL, False), (SMALL, True)]
_TURNS += [(LARGE, True), (SMALL, False), (SMALL, True)]


@dataclass(frozen=True)
class Case:
    number: int
    model: str
    sampled: bool
    prompt: str


def cases(part: Part) -> list[Case]:
    subjects = _HELD_OUT if part == "report" else _TUNING.values()
    columns = [map(form.format, each) for form, each in zip(_TUNING, subjects, strict=True)]
    rows = zip(zip(*columns, strict=True), cycle(_TURNS))
    turns = [(*turn, prompt) for row, turn in rows for prompt in row]
    return [Case(number, *turn) for number, turn in enumerate(turns)]
