"""Made-up languages and very small models, for tests that train."""

import json
import random

import lmcli

SMALL = {"layers": 1, "width": 64, "max_length": 32}
TOPICS = ["ba", "ko", "mi", "tu", "ze", "ra", "fo", "ni"]


def write_topic_corpus(path, documents=160, seed=0):
    """A document repeats one word, and all words are equally common: only context tells which."""
    draw = random.Random(seed)
    texts = []
    for number in range(documents):
        word = TOPICS[number % len(TOPICS)]
        texts.append(" ".join(f"So {' '.join([word] * draw.randint(4, 7))}." for _ in range(draw.randint(4, 6))))
    path.write_text("\n\n".join(texts) + "\n")
    return path


def write_reviews(path, count=80, labels=("bad", "good"), seed=0):
    """The label follows from one word among noise."""
    draw = random.Random(seed)
    with path.open("w") as file:
        for number in range(count):
            words = [*draw.choices(TOPICS[4:], k=draw.randint(1, 6)), TOPICS[number % len(labels)]]
            draw.shuffle(words)
            file.write(json.dumps({"text": "So " + " ".join(words), "label": labels[number % len(labels)]}) + "\n")
    return path


def write_entities(path, count=80, length=6, seed=0):
    """`ba ko` is a PER and `mi` a LOC."""
    draw = random.Random(seed)
    sentences = []
    for _ in range(count):
        parts = [f"{word} O" for word in draw.choices(TOPICS[4:], k=length)]
        parts.insert(draw.randint(0, length), draw.choice(["ba B-PER\nko I-PER", "mi B-LOC"]))
        sentences.append("\n".join(["So O", *parts]))
    path.write_text("\n\n".join(sentences) + "\n")
    return path


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _among_noise(draw, *words, noise=4):
    mixed = [*draw.choices(TOPICS[4:], k=noise), *words]
    draw.shuffle(mixed)
    return "So " + " ".join(mixed)


def write_scores(path, count=80, unit=1.0, origin=0.0, seed=0):
    """`ba` is worth 0.5, `ko` 1.5, `mi` 2.5 and `tu` 3.5 units above the origin."""
    draw = random.Random(seed)
    scored = ((_among_noise(draw, TOPICS[n % 4]), origin + unit * (n % 4 + 0.5)) for n in range(count))
    return write_records(path, ({"text": text, "label": score} for text, score in scored))


def write_label_sets(path, count=80, separator="|", seed=0):
    """The labels are those of `ba`, `ko` and `mi` that the text has, which may be none."""
    draw = random.Random(seed)
    sets = [[word for word in TOPICS[:3] if draw.random() < 0.4] for _ in range(count)]
    path.write_text("text,labels\n" + "".join(f"{_among_noise(draw, *own)},{separator.join(own)}\n" for own in sets))
    return path


def write_tagged_words(path, count=60, length=5, seed=0):
    """A word with an `a` is a NOUN, and any other a VERB."""
    draw = random.Random(seed)
    sentences = [["So", *draw.choices(TOPICS, k=length)] for _ in range(count)]
    tagged = ({"tokens": words, "tags": ["NOUN" if "a" in word else "VERB" for word in words]} for words in sentences)
    return write_records(path, tagged)


def write_questions(path, count=80, noise=4, unanswerable=0, seed=0):
    """The answer is `ba ko`, and the first `unanswerable` texts lack it."""
    draw = random.Random(seed)
    texts = [_among_noise(draw, *["ba ko"] * (number >= unanswerable), noise=noise) for number in range(count)]
    found = [[{"text": "ba ko", "answer_start": text.find("ba ko")}] * ("ba ko" in text) for text in texts]
    pairs = zip(texts, found, strict=True)
    return write_records(path, ({"question": "So mi", "context": text, "answers": own} for text, own in pairs))


def write_choices(path, count=80, seed=0):
    """Of two to four options, the right one has `ba`."""
    draw = random.Random(seed)
    records = []
    for number in range(count):
        options = [_among_noise(draw, "ko", noise=1) for _ in range(2 + number % 3)]
        options[label := draw.randrange(len(options))] = _among_noise(draw, "ba", noise=1)
        records.append({"text": _among_noise(draw), "choices": options, "label": label})
    return write_records(path, records)


def build_models(folder):
    """A path for each of: corpus, tokenizer, reviews, entities, and a model of each task."""
    paths = {
        "corpus": write_topic_corpus(folder / "corpus.txt"),
        "reviews": write_reviews(folder / "reviews.jsonl"),
        "entities": write_entities(folder / "entities.conll"),
        **{name: folder / name for name in ("tokenizer", "mlm", "clm", "nsp", "classify", "ner")},
    }
    lmcli.tokenize_train(paths["corpus"], vocab=300, out=paths["tokenizer"], cache_dir=folder / "cache")
    for task in ("mlm", "clm", "nsp"):
        places = {"tokenizer": paths["tokenizer"], "out": paths[task], "cache_dir": folder / "cache"}
        lmcli.pretrain(task, paths["corpus"], steps=40, device="cpu", **SMALL, **places)
    for task, data in (("classify", "reviews"), ("ner", "entities")):
        lmcli.finetune(
            task, paths[data], model=paths["mlm"], steps=60, batch=16, lr=3e-3, device="cpu", out=paths[task]
        )
    return paths
