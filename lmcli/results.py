"""What the functions of `lmcli` return: the JSON that their commands print. A key is there only where it applies."""

from typing import Any, Required, TypedDict

Metrics = dict[str, float | None]


class Result(TypedDict, total=False):
    kind: Required[str]
    path: str


class SampleResult(Result, total=False):
    files: list[str]


class TokenizerResult(Result, total=False):
    vocab_size: int
    tokens_per_word: float
    unknown_rate: float
    sample_share: float


class ShardsResult(Result, total=False):
    tokens: int
    documents: int
    fingerprint: str
    unknown_rate: float


class TrainingResult(Result, total=False):
    """Of a model; of a checkpoint, with `resume`; or under `dry_run` of a plan, which has every stored setting too."""

    task: str
    metrics: Metrics
    starting_metrics: Metrics  # of a model that was pretrained onward
    parameters: int
    steps: int
    kept_step: int
    tokens: int
    seconds: float
    intervals: dict[str, list[float]]
    folds: int
    seeds: list[dict[str, Any]]
    mean: Metrics
    spread: Metrics
    resume: str
    plan: dict[str, Any]
    estimated_seconds: int
    examples: list[dict[str, Any]]


class DistillResult(TrainingResult, total=False):
    teacher_metrics: Metrics
    speedup: float


class Evaluation(TypedDict, total=False):
    task: Required[str]
    split: Required[str]
    examples: Required[int]
    metrics: Required[Metrics]
    intervals: dict[str, list[float]]
    baseline: Metrics
    thresholds: list[Metrics]
    per_label: dict[str, dict[str, float]]
    confusion: dict[str, Any]
    mistake_counts: dict[str, int]
    protocol: dict[str, Any]
    curve: list[dict[str, Any]]


class ReportResult(Result, total=False):
    runs: int
    groups: list[dict[str, Any]]
    laws: list[dict[str, float]]
    cosines: dict[str, list[float]]  # of each word in two texts, by layer


class CorpusResult(Result, total=False):
    records: int
    read: int
    kept: int
    rejected: int
    reasons: dict[str, int]
    changed: dict[str, int]
    lines: dict[str, int]
    languages: dict[str, int]
    sources: list[dict[str, Any]]
    rules: dict[str, dict[str, float]]
    bad_words: int
    keep: list[str]


class PlanResult(Result, total=False):
    task: str
    vocab_size: int
    budget: dict[str, float]
    machine: dict[str, Any]
    corpus: dict[str, Any]
    laws: dict[str, dict[str, Any]]
    law: str
    run: dict[str, Any]
    notes: list[str]
    command: str


class SweepResult(Result, total=False):
    task: str
    runs: list[dict[str, Any]]
    resume: str
    estimated_seconds: int


class LawResult(Result, total=False):
    task: str | None
    counted: str
    constants: dict[str, float]
    intervals: dict[str, list[float]]
    size_exponent: float
    size_exponent_interval: list[float]
    resamples: int
    mean_error: float
    points: list[dict[str, Any]]
    holdout: list[dict[str, Any]]
    warnings: list[str]


class ExportResult(Result, total=False):
    task: str
    precision: str
    opset: int
    inputs: list[str]
    outputs: list[str]
    bytes: int
    max_error: float
    relative_error: float


class Diagnosis(TypedDict):
    ok: bool
    device: str
    gpus: int
    no_gpu_reason: str | None
    precision: str
    attention: str
    attention_reason: str
    gflops: int
    relative_errors: dict[str, float | None]
    tolerance: float
    workspace: str
    versions: dict[str, str]


class Served(TypedDict):
    kind: str
    url: str
    requests: int
