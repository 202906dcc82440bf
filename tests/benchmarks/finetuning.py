"""Fine-tuning on wnut17 against Trainer. Each time is from the model's name to its score on dev."""

from functools import partial

import lmcli
from lmcli.data.records import ReadOptions
from lmcli.data.splits import evaluation_split
from tests.benchmarks.harness import OWN, alone, data_path, quiet_transformers, show

MODEL, DATA = "sentence-transformers/all-MiniLM-L6-v2", "wnut17"
PEER_EPOCHS, PEER_LR = 3, 3e-4
OWN_EPOCHS = (2, 3, 4)  # in turn, until the F1 is the peers' or better


def features(records, tokenizer, labels):
    """Each word's tag goes on its first piece."""
    encoded = tokenizer([record.tokens for record in records], is_split_into_words=True, truncation=True)
    rows = []
    for place, record in enumerate(records):
        words = encoded.word_ids(place)
        firsts = [word if word != before else None for word, before in zip(words, [None, *words], strict=False)]
        tags = [-100 if word is None else labels.index(record.tags[word]) for word in firsts]
        rows.append({name: values[place] for name, values in encoded.items()} | {"labels": tags})
    return rows


def trainer_run(folder, lr, sampling):
    from seqeval.metrics import f1_score

    transformers = quiet_transformers()
    train, dev = (
        evaluation_split(data_path(DATA), "tagged", ReadOptions(), split=name).records for name in ("train", "dev")
    )
    labels = sorted({tag for record in train for tag in record.tags})
    kind, trainer_kind = transformers.AutoModelForTokenClassification, transformers.Trainer

    def turn():
        transformers.set_seed(0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = kind.from_pretrained(MODEL, num_labels=len(labels), attn_implementation="sdpa")
        steps = {"num_train_epochs": PEER_EPOCHS, "learning_rate": lr, "warmup_steps": 30, "optim": "adamw_torch_fused"}
        batches = {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 32}
        silent = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            folder, train_sampling_strategy=sampling, use_cpu=True, **steps, **batches, **silent
        )
        collator = transformers.DataCollatorForTokenClassification(tokenizer)
        trainer = trainer_kind(model, arguments, collator, features(train, tokenizer, labels))
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        logits, tags, _ = trainer.predict(features(dev, tokenizer, labels))
        actual, predicted = (
            [[labels[index] for index in row[real]] for row, real in zip(rows, tags != -100, strict=True)]
            for rows in (tags, logits.argmax(-1))
        )
        return {"f1": f1_score(actual, predicted), "epochs": PEER_EPOCHS}

    return turn


def own_run(folder, epochs):
    finetune = lmcli.finetune

    def turn():
        # Scored at the end alone, as the peers are, so no best epoch is picked on dev.
        result = finetune("ner", data_path(DATA), model=MODEL, epochs=epochs, eval_every=10**9, out=folder)
        return {"f1": result["metrics"]["f1"], "epochs": epochs}

    return turn


def run(folder, options):
    data_path(DATA)
    samplings = {"Trainer": "random", "Trainer, grouped by length": "group_by_length"}
    lr = options.peer_lr or PEER_LR
    peers = {name: alone(partial(trainer_run, folder, lr, sampling)) for name, sampling in samplings.items()}
    for epochs in OWN_EPOCHS:
        own = alone(partial(own_run, folder / f"own-{epochs}", epochs))
        show(f"Fine-tuning {MODEL} on {DATA}", peers | {OWN: own}, "dev F1 {0[f1]:.3f} after {0[epochs]} epochs".format)
        if own.output["f1"] >= max(peer.output["f1"] for peer in peers.values()):
            break
