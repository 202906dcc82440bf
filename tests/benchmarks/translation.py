"""multi30k's val from English to German with t5-small, greedily. Every model is loaded beforehand."""

import gzip
from functools import partial

import torch

import lmcli
from tests.benchmarks.harness import OWN, alone, data_path, quiet_transformers, show, take_turns
from tests.benchmarks.precisions import convert_for_ctranslate2
from tests.benchmarks.prediction import in_length_order

MODEL, NEW_TOKENS, PEER_BATCHES = "google-t5/t5-small", 256, (32, 128)


def lines(language):
    with gzip.open(data_path(f"multi30k/val.{language}.gz"), "rt", encoding="utf-8") as file:
        return [line.strip() for line in file if line.strip()]


def prompts():
    return [f"translate English to German: {line}" for line in lines("en")]


def _own_run(precision):
    model, texts = lmcli.load(MODEL, precision=precision, device="cpu", max_new_tokens=NEW_TOKENS), prompts()
    return lambda: [answer["completion"] for answer in model.predict(texts)]


def generate_run(size):
    transformers = quiet_transformers()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)

    @torch.inference_mode()
    def translate(texts):
        batches = (
            tokenizer(texts[at : at + size], padding=True, return_tensors="pt") for at in range(0, len(texts), size)
        )
        written = (model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False) for batch in batches)
        return [text for ids in written for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]

    return partial(in_length_order, tokenizer, prompts(), translate)


def _ctranslate2_run(folder, size):
    """It sorts by length itself, and drops finished texts from a batch."""
    import ctranslate2

    tokenizer, texts = quiet_transformers().AutoTokenizer.from_pretrained(MODEL), prompts()
    translator = ctranslate2.Translator(folder, compute_type="int8", intra_threads=torch.get_num_threads())

    def turn():
        sources = list(map(tokenizer.convert_ids_to_tokens, tokenizer(texts)["input_ids"]))
        results = translator.translate_batch(sources, max_batch_size=size, beam_size=1, max_decoding_length=NEW_TOKENS)
        written = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        return tokenizer.batch_decode(written, skip_special_tokens=True)

    return turn


def _show(title, results):
    import sacrebleu

    def remark(texts):
        same = sum(own == text for own, text in zip(results[OWN].output, texts, strict=True))
        return f"BLEU {sacrebleu.corpus_bleu(texts, [lines('de')]).score:.2f}, {same:,} texts as lmcli's"

    show(f"Translating multi30k's val with {MODEL}, in {title}", results, remark)


def run(folder, options):
    data_path("multi30k")
    contestants = {OWN: partial(_own_run, "fp32")}
    contestants |= {f"generate, batches of {size}": partial(generate_run, size) for size in PEER_BATCHES}
    _show("fp32", take_turns(contestants, options.repeats or 3))


def in_int8(folder, options):
    data_path("multi30k")
    alone(partial(convert_for_ctranslate2, MODEL, converted := str(folder / "ctranslate2")))
    contestants = {OWN: partial(_own_run, "int8")}
    for size in PEER_BATCHES:
        contestants[f"CTranslate2, batches of {size}"] = partial(_ctranslate2_run, converted, size)
    _show("int8", take_turns(contestants, options.repeats or 3))
