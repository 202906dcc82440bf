"""`lmcli export onnx`: an encoder with its head, as a file that runs without lmcli or torch."""

import tempfile
from pathlib import Path
from typing import cast

from lmcli import events
from lmcli.errors import InputError
from lmcli.export.folder import ONNX_FILE, write_export
from lmcli.export.padded import OUTPUTS, PaddedNetwork
from lmcli.model.files.sentence_modules import SentenceModules
from lmcli.model.files.stored import StoredModel
from lmcli.options.exporting import ExportOnnxOptions
from lmcli.results import ExportResult
from lmcli.runtime.extras import require
from lmcli.stages.api import command
from lmcli.stages.inputs import newest_model
from lmcli.store.manifest import Manifest
from lmcli.store.output import Output, check_output
from lmcli.tasks.registry import task_of_model

_MOST_BYTES = 2**31  # in one protocol buffer
_NOTABLE_ERROR = 0.1


def _exportable_task(model: StoredModel, asked: str | None) -> str:
    config = model.config
    if config.causal:
        kind = "an encoder-decoder" if config.encoder_layers else "a decoder"
        raise InputError(f"is {kind}, and only encoders can be exported. Run it with `lmcli predict`.", model.name)
    task = task_of_model(asked, model, "predict").name
    if task not in OUTPUTS:
        raise InputError(f"its {task} head cannot be exported. Give --task mlm or --task embed.", model.name)
    if config.bilstm_width and task not in ("embed", "mlm"):
        raise InputError("has a BiLSTM head, which cannot be exported. Fine-tune it with --head linear.", model.name)
    # A tied output layer is stored again, transposed.
    weights = model.network.parameter_count + (task == "mlm" and config.tied) * config.vocab_size * config.table_width
    if 4 * weights >= _MOST_BYTES:
        raise InputError(f"has {weights:,} weights, and one ONNX file holds 2 GiB of them in fp32.", model.name)
    return task


@command(ExportOnnxOptions)
def export_onnx(options: ExportOnnxOptions) -> ExportResult:
    require("export onnx", "onnx", "onnx", "onnxruntime", "onnxscript")
    from lmcli.export.check import Check
    from lmcli.export.graph import OPSET, write_fp32, write_int8

    check_output(options.out, options.overwrite)
    model = StoredModel.open(options.model or newest_model())
    task, precision = _exportable_task(model, options.task), options.precision
    modules = ((model.sentence_modules if task == "embed" else None) or SentenceModules()).whole(model.name)
    max_length = model.sequence_length(
        None, modules.max_length if task == "embed" else model.settings.get("max_length")
    )
    takes_segments = bool(model.tokenizer.wrap([0], [0])[1].any())
    padded = PaddedNetwork(model.network.for_inference(), task, takes_segments, modules)
    manifest = Manifest("export", {"model": model.name, "task": task, "precision": precision})
    with (
        Output(options.out, "export", manifest, options.overwrite, origin=model.folder) as output,
        tempfile.TemporaryDirectory(prefix="lmcli-") as scratch,
    ):
        events.note(f"Exporting {model.name} for {task}, in {precision}.")
        check = Check(padded, model.tokenizer, model.context)
        write_fp32(padded, graph := Path(scratch, "fp32.onnx"))
        deviation = check.deviation(graph, "fp32")  # under int8 too, whose rounding would hide a fault in the graph
        if precision == "int8":
            write_int8(graph, graph := Path(scratch, "int8.onnx"))
            deviation = check.deviation(graph, "int8")
        if deviation.relative_error > _NOTABLE_ERROR:
            events.warn(f"int8 moves the outputs by {deviation.relative_error:.0%}. Score the export on your own data.")
        write_export(output.folder, graph, model, precision, max_length)
        result = {
            "task": task,
            "precision": precision,
            "opset": OPSET,
            "inputs": padded.input_names,
            "outputs": list(OUTPUTS[task]),
            "bytes": (output.folder / ONNX_FILE).stat().st_size,
        }
        return cast(ExportResult, output.finish(result | deviation._asdict()))
