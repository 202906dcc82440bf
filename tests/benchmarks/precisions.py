"""int8 against other runtimes' int8, and against lmcli's own fp32. Every model is loaded beforehand."""

from functools import partial

import numpy as np
import torch

import lmcli
from tests.benchmarks import generation, prediction
from tests.benchmarks.harness import OWN, alone, data_path, quiet_transformers, show, take_turns
from tests.benchmarks.prediction import MODEL, dev_rows, in_length_order, onnx_run, own_loaded_run, right_count

TAGGER, PEER_BATCHES = "dslim/bert-base-NER", (16, 32)


def _other_precisions():
    has_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return ["fp32", *["bf16"] * has_bf16]


def _quantise_onnx(exact, quick):
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    prediction.export_onnx(exact)()
    return partial(quantize_dynamic, exact, quick, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


def convert_for_ctranslate2(model, folder):
    from ctranslate2.converters import TransformersConverter

    quiet_transformers()
    return partial(TransformersConverter(model).convert, folder, quantization="int8")


def _ctranslate2_run(folder, size):
    """It runs the encoder, and leaves the head to its caller."""
    import ctranslate2

    transformers = quiet_transformers()
    encoder = ctranslate2.Encoder(folder, compute_type="int8", intra_threads=torch.get_num_threads())
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    head, labels = torch.nn.Sequential(model.pre_classifier, torch.nn.ReLU(), model.classifier), model.config.id2label

    @torch.inference_mode()
    def classify(texts):
        ids = tokenizer(texts)["input_ids"]
        batches = (encoder.forward_batch(ids[start : start + size]) for start in range(0, len(ids), size))
        firsts = np.concatenate([np.array(batch.last_hidden_state)[:, 0] for batch in batches])
        return [labels[int(index)] for index in head(torch.from_numpy(firsts)).argmax(-1)]

    return partial(in_length_order, tokenizer, [row[0] for row in dev_rows()], classify)


def classifying(folder, options):
    data_path("sst2")
    exact, quick, converted = (str(folder / name) for name in ("fp32.onnx", "int8.onnx", "ctranslate2"))
    alone(partial(_quantise_onnx, exact, quick))
    alone(partial(convert_for_ctranslate2, MODEL, converted))
    contestants = {OWN: partial(own_loaded_run, MODEL)}
    contestants |= {f"lmcli in {own}": partial(own_loaded_run, MODEL, own) for own in _other_precisions()}
    for size in PEER_BATCHES:
        contestants[f"ONNX Runtime, batches of {size}"] = partial(onnx_run, quick, size)
        contestants[f"CTranslate2, batches of {size}"] = partial(_ctranslate2_run, converted, size)
    results = take_turns(contestants, options.repeats or 5, warm_ups=1)
    show(f"SST-2's dev set in int8 with {MODEL}", results, lambda labels: f"{right_count(labels)} right")


def _scoring_run(data, **options):
    return lambda: lmcli.evaluate(data, device="cpu", **options)["metrics"]


def _scores(title, metric, data, **options):
    names = {"int8": OWN} | {own: f"lmcli in {own}" for own in _other_precisions()}
    contestants = {name: partial(_scoring_run, data, precision=own, **options) for own, name in names.items()}
    show(f"{title} in int8, loading included", take_turns(contestants), lambda found: f"{metric} {found[metric]:.4f}")


def tagging(folder, options):
    _scores(f"wikigold with {TAGGER}", "f1", data_path("wikigold"), model=TAGGER)


def _completing_run(precision):
    settings = {"max_new_tokens": generation.NEW_TOKENS, "temperature": 0, "device": "cpu"}
    model = lmcli.load(generation.MODEL, precision=precision, **settings)
    return lambda: model.predict(generation.PROMPTS[5])["completion"]


def _ctranslate2_completing_run(folder):
    import ctranslate2

    tokenizer = quiet_transformers().AutoTokenizer.from_pretrained(generation.MODEL)
    generator = ctranslate2.Generator(folder, compute_type="int8", intra_threads=torch.get_num_threads())
    settings = {"max_length": generation.NEW_TOKENS, "include_prompt_in_result": False}

    def turn():
        (result,) = generator.generate_batch([tokenizer.tokenize(generation.PROMPTS[5])], **settings)
        return tokenizer.decode(result.sequences_ids[0])

    return turn


def generating(folder, options):
    alone(partial(convert_for_ctranslate2, generation.MODEL, str(folder / "ctranslate2")))
    contestants = {OWN: partial(_completing_run, "int8")}
    contestants |= {f"lmcli in {own}": partial(_completing_run, own) for own in _other_precisions()}
    contestants["CTranslate2"] = partial(_ctranslate2_completing_run, str(folder / "ctranslate2"))
    count = quiet_transformers().AutoTokenizer.from_pretrained(generation.MODEL).tokenize
    results = take_turns(contestants, options.repeats or 7, warm_ups=1)
    show(f"One prompt in int8 with {generation.MODEL}", results, lambda text: f"{len(count(text))} new tokens")
    (text := folder / "text.txt").write_text(data_path("wikitext-2-raw/wiki.test.raw").read_text()[:60_000])
    _scores("The first 60,000 characters of WikiText-2's test file", "perplexity", text, model=generation.MODEL)
