"""Short reviews of things, places and shows, as CSV."""

import re

from lmcli.samples.composing import Draw, compose, entries

# For each kind of subject: the things reviewed, and their aspects.
_SUBJECTS = {
    "product": (
        entries("""
            phone | kettle | toaster | laptop | camera | backpack | printer | lamp | keyboard | blender
            scooter | watch | speaker | chair | tent | jacket
        """),
        entries("design | build quality | finish | manual | packaging | customer support"),
    ),
    "place": (
        entries("""
            hotel | restaurant | bistro | cafe | pub | guest house | hostel | bakery | diner | resort
            canteen | pizzeria | bar | inn | tea room | campsite
        """),
        entries("service | food | atmosphere | breakfast | coffee | menu | view"),
    ),
    "story": (
        entries("""
            film | book | musical | movie | novel | series | sequel | play | show | thriller | memoir
            comedy | drama | documentary | podcast | story
        """),
        entries("plot | ending | writing | dialogue | opening | pacing | main character"),
    ),
}
_WORDS = {
    "positive": {
        "ADJECTIVE": entries("""
            great | excellent | wonderful | good | lovely | superb | fantastic | brilliant | amazing | perfect
            delightful | impressive
        """),
        "FELT": entries("loved | enjoyed | liked | adored"),
        "MOOD": entries("happy | pleased | delighted | impressed | thrilled"),
        "NOUN": entries("joy | pleasure | delight | treat | gem"),
    },
    "negative": {
        "ADJECTIVE": entries("""
            terrible | awful | poor | bad | dreadful | disappointing | horrible | mediocre | dull | boring
            lousy | annoying
        """),
        "FELT": entries("hated | disliked | regretted choosing | could not stand"),
        "MOOD": entries("unhappy | disappointed | annoyed | frustrated | fed up"),
        "NOUN": entries("mess | letdown | disaster | waste of money | waste of time"),
    },
}
_VERDICTS = {
    "positive": entries("""
        Highly recommended. | Five stars. | Worth every penny. | I would choose it again.
        The best I have tried. | I love it. | Better than I had hoped.
    """),
    "negative": entries("""
        Avoid it. | One star. | Save your money. | Never again. | The worst I have tried.
        I want a refund. | Worse than I had feared.
    """),
}
_FRAMES = entries("""
    this THING is DEGREE ADJECTIVE.
    I FELT this THING.
    if you ask me, the ASPECT makes this THING ADJECTIVE.
    the ASPECT was DEGREE ADJECTIVE.
    what a ADJECTIVE THING!
    we were DEGREE MOOD with the THING.
    you will struggle to find a THING as ADJECTIVE as this one.
    a ADJECTIVE THING, and the ASPECT is ADJECTIVE too.
    this THING was a real NOUN.
    my partner FELT the THING, and so did I.
    my neighbour calls this THING a NOUN, and I agree.
    I found the ASPECT ADJECTIVE and the rest ADJECTIVE.
    honestly, the whole THING is a NOUN.
    it left me MOOD, mostly because of the ADJECTIVE ASPECT.
    ask me about the ASPECT and I have one word: ADJECTIVE.
    everything about this THING is ADJECTIVE.
    the ASPECT is ADJECTIVE, so I am MOOD with my choice.
    we FELT the ASPECT most of all.
    looking back, we FELT the THING more than we expected to.
    for the price, it is a ADJECTIVE THING.
    I have rarely been so MOOD with a THING.
    the THING turned out to be DEGREE ADJECTIVE.
    the whole family ended up MOOD with this ADJECTIVE THING.
    ADJECTIVE ASPECT, ADJECTIVE THING.
    it was ADJECTIVE from the very start.
    I had heard that the THING was ADJECTIVE, and it is.
    even the ASPECT struck us as DEGREE ADJECTIVE.
    all in all, a ADJECTIVE experience.
    I FELT it, especially the ASPECT.
    our friends thought the THING was ADJECTIVE as well.
    a week on, I am still MOOD: the THING was a NOUN.
    the ASPECT alone made it a NOUN.
""")
_DEGREES = entries("really | very | quite | truly | pretty | just | so")
_OPENINGS = entries("""
    A friend told me about it. | I had no idea what to expect. | We chose it at the last minute.
    I read a few reviews first. | This was a birthday present. | I do not often write reviews.
    My sister picked it. | It was on offer last month.
""")


def _review(draw: Draw) -> str:
    label = draw.shared(list(_WORDS))
    things, aspects = _SUBJECTS[draw.shared(list(_SUBJECTS))]
    slots = _WORDS[label] | {"THING": [draw.divided(things)], "ASPECT": aspects, "DEGREE": _DEGREES}

    def fill(slot: re.Match[str]) -> str:
        word = draw.shared(slots[slot[0]])
        if len(slots[slot[0]]) > 1:  # no word twice in a review
            slots[slot[0]] = [other for other in slots[slot[0]] if other != word]
        return word

    text = re.sub(r"\ba(?= [aeiou])", "an", re.sub(r"[A-Z]{4,}", fill, draw.divided(_FRAMES)))
    text = text[0].upper() + text[1:]
    if draw.chance(0.25):
        text = f"{draw.shared(_OPENINGS)} {text}"
    if draw.chance(0.35):
        text = f"{text} {draw.shared(_VERDICTS[label])}"
    return f'"{text}",{label}\n' if "," in text else f"{text},{label}\n"


def review_files() -> dict[str, str]:
    return {split: "text,label\n" + "".join(rows) for split, rows in compose(_review).items()}
