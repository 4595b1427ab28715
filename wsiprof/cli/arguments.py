"""What is read from the command line's words before they are parsed."""

from itertools import pairwise

_TAKE_ONE_MODEL = ("tui", "record", "tune", "demo")
_TAKE_SLIDES = ("tui", "record", "tune", "bench", "doctor")


def take_slides(words: list[str]) -> tuple[list[str], list[str]]:
    """The words with only the first slide left in them, and all the slides.

    A shell's glob puts thousands after one --slide, and the parser's time grows as their square.
    """
    if not words or words[0] not in _TAKE_SLIDES:
        return words, []
    rest, slides, in_slides = [], [], False
    for word, after in pairwise([*words, "-"]):
        if word.startswith("--slide="):
            slides.append(word.removeprefix("--slide="))
            in_slides = True
        elif word == "--slide" and not after.startswith("-"):
            in_slides = True
        elif in_slides and not word.startswith("-"):
            slides.append(word)
        else:
            rest.append(word)
            in_slides = False
    return [rest[0], *(f"--slide={first}" for first in slides[:1]), *rest[1:]], slides


def overruled_models(words: list[str]) -> str | None:
    """A notice, if a later --model replaces another one."""
    if not words or words[0] not in _TAKE_ONE_MODEL:
        return None
    models = [
        word.removeprefix("--model=")
        for before, word in pairwise(words)
        if before == "--model" or word.startswith("--model=")
    ]
    others = dict.fromkeys(model for model in models if model != models[-1])
    if not others:
        return None
    return f"only the last --model counts, so {models[-1]} is run and not {' or '.join(others)}"
