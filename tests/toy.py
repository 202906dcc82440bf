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
