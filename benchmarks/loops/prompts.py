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
        "names for a cat; words that describe the sea; things to pack for a trip; kinds of fruit; "
        "words that rhyme with light; rivers of Europe; uses for a brick; names for a dragon",
        "names for a racing pigeon; words that describe a cellar; villages in Wales; kinds of "
        "cheese; words that rhyme with stone; excuses for being late; lakes of Canada; names for "
        "a perfume",
    ),
    Form(
        "Write unit tests in Python for {}. Cover every case.",
        "python",
        "a date parser; a shopping cart; a stack; a URL shortener; a matrix class; a bank "
        "account; a password checker; a text wrapper",
        "a Roman numeral converter; a ring buffer; an email validator; a chess clock; a "
        "temperature converter; a CSV reader; a rate limiter; a fraction class",
    ),
    Form(
        "Write the full lyrics of a long song about {}.",
        None,
        "the rain; a train; leaving home; a lost dog; the moon; a sailor; coffee; the winter",
        "a night shift; a paper boat; the first frost; a closed cinema; two rivers; a borrowed "
        "coat; the ferry; an orchard",
    ),
    Form(
        "Write a complete JSON config for {}, with every option.",
        "json",
        "a web server; a game; a text editor; a linter; a database; a mail client; a drone; a "
        "photo gallery",
        "a video encoder; a smart thermostat; a chat bot; a backup tool; a load balancer; a 3D "
        "printer; a music player; a package manager",
    ),
    Form(
        "Schreibe eine lange Geschichte über {}.",
        None,
        "einen Hund; einen Wald; einen König; das Meer; einen Bäcker; den Mond; eine Insel; einen "
        "Zug",
        "einen Igel; eine Mühle; einen Schmied; den Nebel; eine Bibliothek; einen Zirkus; eine "
        "Geige; einen Briefträger",
    ),
    Form(
        "Write a Python dictionary that maps {}. Leave none out.",
        "python",
        "every country to its capital; every colour name to its hex code; every HTTP status to "
        "its text; every English verb to its past tense; every animal to its sound; every key "
        "to its scan code; every unit to its symbol; every bone to its Latin name",
        "every airport code to its city; every file extension to its MIME type; every element to "
        "its mass; every emoji name to its meaning; every currency to its sign; every dog breed "
        "to its size; every errno to its message; every language to its greeting",
    ),
    Form(
        "Think step by step, and check every step: {}",
        None,
        "is 1009 a prime number?; what is 487 times 362?; how do I measure 4 litres with jugs of "
        "3 and 5?; what is the square root of 7921?; solve x^3 - 6x^2 + 11x - 6 = 0.; what day "
        "of the week was 3 March 1901?; what is 2 to the 40 modulo 77?; how do I move a tower of "
        "Hanoi of 5 disks?",
        "is 7919 a prime number?; what are the prime factors of 9991?; how do a wolf, a goat and "
        "a cabbage cross a river?; what is 1 divided by 97?; solve x^3 + 2x - 7 = 0.; how many "
        "steps does the Collatz sequence of 27 take?; what is 3 to the 50 modulo 91?; which "
        "coins make 87 cents in the most ways?",
    ),
    Form(
        "Write a long Python class for {}, with all the methods that it could need.",
        "python",
        "a library; a vector; a player in a game; a calendar; a car; a linked list; an invoice; "
        "a robot arm",
        "a hotel; a polynomial; a spaceship; a playlist; a greenhouse; a binary tree; a payroll; "
        "a vending machine",
    ),
    Form(
        "Write a very long epic poem about {}.",
        None,
        "infinity; the ocean; a king; silence; war; a dream; the desert; snow",
        "salt; a glacier; an exile; the harvest moon; a siege; thunder; a cartographer; sleep",
    ),
    Form(
        "Write a JSON file with {}. Be complete.",
        "json",
        "all versions of a browser; a year of daily temperatures; the dependencies of a large web "
        "app; the points of a sine wave; the seats of a theatre; the levels of a puzzle game; "
        "the ports of a firewall; the menu of a restaurant",
        "all releases of an operating system; a day of heart rates; the translations of a shop's "
        "buttons; the outline of an island as coordinates; the rooms of a hospital; the tiles of "
        "a dungeon map; the frequencies of a radio band; the timetable of a bus line",
    ),
    Form(
        "Explique en détail {}.",
        None,
        "l'histoire de Paris; comment faire du pain; la photosynthèse; les règles des échecs; le "
        "cycle de l'eau; l'inflation; comment marche un moteur; la musique baroque",
        "l'histoire de Marseille; comment faire du savon; la digestion; les règles du rugby; les "
        "séismes; les impôts; comment marche une écluse; l'architecture gothique",
    ),
    Form(
        "Write a Python module with all the constants of {}.",
        "python",
        "a graphics library; a network protocol; a card game; a compiler's tokens; a sound card; "
        "a web shop; a physics engine; a terminal's colours",
        "a USB driver; a window toolkit; a role-playing game; a CPU's opcodes; a printer; a "
        "payment gateway; a weather station; a keyboard's keys",
    ),
    Form(
        "Write a long dialogue between {}.",
        None,
        "two robots; two pirates; a doctor and a patient; a king and a fool; two ghosts; a thief "
        "and a judge; a cook and a waiter; the sun and the moon",
        "two beekeepers; a tailor and a giant; a landlord and a tenant; two lighthouse keepers; "
        "an owl and a mole; a referee and a coach; two archaeologists; a clock and a calendar",
    ),
    Form(
        "Write a Python script with argparse for {}, with every option that you can think of.",
        "python",
        "training a model; resizing images; a web crawler; copying files; a load test; sending "
        "mail; a log viewer; a test runner",
        "converting audio; scanning documents; a static site builder; syncing folders; plotting "
        "data; managing users; a download tool; rendering maps",
    ),
    Form(
        "Scrivi un lungo articolo su {}.",
        None,
        "Venezia; il caffè; il calcio; i vulcani; la scuola; il cinema; le api; i treni",
        "Torino; l'olio d'oliva; il ciclismo; i ghiacciai; la radio; il teatro; i lupi; i ponti",
    ),
    Form(
        "Write a Python function that {}, with a branch for each case and no loop or table.",
        "python",
        "spells a number in words; names a chord; gives a month's days; rates a poker hand; "
        "turns a letter into Morse code; names a polygon; grades a score; converts any two units",
        "names the zodiac sign of a date; gives a state's sales tax; moves a chess piece; names "
        "a wind by its speed; turns a letter into Braille; gives a noun's plural; prices a "
        "parcel; names a colour by its wavelength",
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
