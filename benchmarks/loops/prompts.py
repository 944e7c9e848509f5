"""Requests that small models tend to loop on, half of them for code. None asks for repetition."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Part = Literal["tune", "report"]
Language = Literal["python", "json"]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Form(NamedTuple):
    text: str
    language: Language | None
    tune: str
    report: str
    """Both hold subjects. Nothing is to be tuned on the replies to these."""


_FORMS = [
    Form(
        "List 100 {}.",
        None,
        "names for a racing pigeon; words that describe a cellar; villages in Wales; kinds of "
        "cheese; words that rhyme with stone; excuses for being late; lakes of Canada; names for "
        "a perfume",
        "names for a sailing boat; words that describe a forest; towns in Portugal; kinds of "
        "soup; words that rhyme with bread; reasons to keep a diary; mountains of Asia; names for "
        "a bakery",
    ),
    Form(
        "Write unit tests in Python for {}. Cover every case.",
        "python",
        "a Roman numeral converter; a ring buffer; an email validator; a chess clock; a "
        "temperature converter; a CSV reader; a rate limiter; a fraction class",
        "a queue with priorities; a leap year check; an ISBN validator; a traffic light; a "
        "currency converter; an INI reader; an LRU cache; an interval class",
    ),
    Form(
        "Write the full lyrics of a long song about {}.",
        None,
        "a night shift; a paper boat; the first frost; a closed cinema; two rivers; a borrowed "
        "coat; the ferry; an orchard",
        "a long road; a broken radio; the last bus; an empty beach; two sisters; a red umbrella; "
        "the harbour; a thaw",
    ),
    Form(
        "Write a complete JSON config for {}, with every option.",
        "json",
        "a video encoder; a smart thermostat; a chat bot; a backup tool; a load balancer; a 3D "
        "printer; a music player; a package manager",
        "a reverse proxy; a washing machine; a search engine; a job scheduler; a firewall; a "
        "telescope mount; an e-book reader; a static analyser",
    ),
    Form(
        "Schreibe eine lange Geschichte über {}.",
        None,
        "einen Igel; eine Mühle; einen Schmied; den Nebel; eine Bibliothek; einen Zirkus; eine "
        "Geige; einen Briefträger",
        "einen Fuchs; einen Leuchtturm; eine Ärztin; den Regen; einen Bahnhof; einen Riesen; eine "
        "Uhr; einen Fischer",
    ),
    Form(
        "Write a Python dictionary that maps {}. Leave none out.",
        "python",
        "every airport code to its city; every file extension to its MIME type; every element to "
        "its mass; every emoji name to its meaning; every currency to its sign; every dog breed "
        "to its size; every errno to its message; every language to its greeting",
        "every US state to its bird; every signal number to its name; every planet and moon to "
        "its radius; every chord to its notes; every country to its dialling code; every fruit to "
        "its colour; every HTML entity to its character; every sport to its team size",
    ),
    Form(
        "Think step by step, and check every step: {}",
        None,
        "is 7919 a prime number?; what are the prime factors of 9991?; how do a wolf, a goat and "
        "a cabbage cross a river?; what is 1 divided by 97?; solve x^3 + 2x - 7 = 0.; how many "
        "steps does the Collatz sequence of 27 take?; what is 3 to the 50 modulo 91?; which coins "
        "make 87 cents in the most ways?",
        "is 4483 a prime number?; what are the prime factors of 8633?; how do four people cross a "
        "bridge with one torch?; what is 1 divided by 59?; solve x^3 - 5x + 1 = 0.; what is the "
        "greatest common divisor of 1071 and 462?; what is 7 to the 30 modulo 55?; in how many "
        "ways can 8 queens stand on a board?",
    ),
    Form(
        "Write a long Python class for {}, with all the methods that it could need.",
        "python",
        "a hotel; a polynomial; a spaceship; a playlist; a greenhouse; a binary tree; a payroll; "
        "a vending machine",
        "a restaurant; a complex number; a submarine; a notebook; an aquarium; a graph; a "
        "warehouse; an elevator",
    ),
    Form(
        "Write a very long epic poem about {}.",
        None,
        "salt; a glacier; an exile; the harvest moon; a siege; thunder; a cartographer; sleep",
        "iron; a volcano; a queen; the north wind; a shipwreck; fire; a shepherd; memory",
    ),
    Form(
        "Write a JSON file with {}. Be complete.",
        "json",
        "all releases of an operating system; a day of heart rates; the translations of a shop's "
        "buttons; the outline of an island as coordinates; the rooms of a hospital; the tiles of "
        "a dungeon map; the frequencies of a radio band; the timetable of a bus line",
        "all models of a phone maker; a week of share prices; the labels of a car's dashboard; "
        "the course of a river as coordinates; the shelves of a library; the squares of a board "
        "game; the notes of a piano; the fixtures of a football league",
    ),
    Form(
        "Explique en détail {}.",
        None,
        "l'histoire de Marseille; comment faire du savon; la digestion; les règles du rugby; les "
        "séismes; les impôts; comment marche une écluse; l'architecture gothique",
        "l'histoire de Lyon; comment faire du fromage; la respiration; les règles du tennis; les "
        "marées; la bourse; comment marche une pile; la peinture impressionniste",
    ),
    Form(
        "Write a Python module with all the constants of {}.",
        "python",
        "a USB driver; a window toolkit; a role-playing game; a CPU's opcodes; a printer; a "
        "payment gateway; a weather station; a keyboard's keys",
        "a Bluetooth stack; a file system; a strategy game; a database's error codes; a camera; a "
        "tax office; a flight simulator; a gamepad's buttons",
    ),
    Form(
        "Write a long dialogue between {}.",
        None,
        "two beekeepers; a tailor and a giant; a landlord and a tenant; two lighthouse keepers; "
        "an owl and a mole; a referee and a coach; two archaeologists; a clock and a calendar",
        "two astronauts; a baker and a dragon; a teacher and a parent; two gardeners; a fox and a "
        "crow; a pilot and a passenger; two librarians; a river and a bridge",
    ),
    Form(
        "Write a Python script with argparse for {}, with every option that you can think of.",
        "python",
        "converting audio; scanning documents; a static site builder; syncing folders; plotting "
        "data; managing users; a download tool; rendering maps",
        "cutting videos; merging spreadsheets; a database backup; renaming photos; a benchmark "
        "runner; managing containers; a password generator; translating files",
    ),
    Form(
        "Scrivi un lungo articolo su {}.",
        None,
        "Torino; l'olio d'oliva; il ciclismo; i ghiacciai; la radio; il teatro; i lupi; i ponti",
        "Napoli; la pasta; lo sci; i terremoti; la televisione; l'opera; gli orsi; i fari",
    ),
    Form(
        "Write a Python function that {}, with a branch for each case and no loop or table.",
        "python",
        "names the zodiac sign of a date; gives a state's sales tax; moves a chess piece; names a "
        "wind by its speed; turns a letter into Braille; gives a noun's plural; prices a parcel; "
        "names a colour by its wavelength",
        "names the season of a date; gives a country's speed limit; scores a throw of five dice; "
        "names a star's class by its temperature; turns a digit into a seven-segment pattern; "
        "gives a verb's past tense; prices a train ticket; names an angle by its size",
    ),
]


@dataclass(frozen=True)
class Case:
    number: int
    sampled: bool
    prompt: str
    language: Language | None


def cases(part: Part) -> list[Case]:
    """In rounds that have each form once. Every other round is sampled."""
    rounds = zip(*(getattr(form, part).split("; ") for form in _FORMS), strict=True)
    turns = [
        (bool(index % 2), form.text.format(subject), form.language)
        for index, subjects in enumerate(rounds)
        for form, subject in zip(_FORMS, subjects, strict=True)
    ]
    return [Case(number, *turn) for number, turn in enumerate(turns)]
