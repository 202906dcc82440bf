"""transformers' side of pretraining, as a careful user would write it: a plain loop, SDPA and fused AdamW."""

import numpy as np
import torch

from lmcli.model.architectures import HEAD_SIZE, SIZES
from tests.benchmarks.harness import quiet_transformers


def new_model(objective, size, vocab_size, positions, dropout):
    """BERT for mlm, GPT-2 for clm."""
    transformers, (layers, width) = quiet_transformers(), SIZES[size]
    shape = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": width // HEAD_SIZE}
    shape |= {"vocab_size": vocab_size, "max_position_embeddings": positions, "attn_implementation": "sdpa"}
    torch.manual_seed(0)
    if objective == "mlm":
        rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        return transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=4 * width, **shape, **rates))
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    # The same function as GPT-2's default, in one fused operation.
    faster = {"activation_function": "gelu_pytorch_tanh", "use_cache": False}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**shape, **rates, **faster, bos_token_id=0, eos_token_id=0)
    )


def padded_batch(examples, causal):
    """Padded to its longest sequence, with no mask where none is needed."""
    lengths = np.array([len(example) for example in examples])
    ids, labels = np.zeros((len(examples), lengths.max()), np.int64), np.full((len(examples), lengths.max()), -100)
    for place, example in enumerate(examples):
        ids[place, : len(example)], labels[place, example.rows] = example.ids, example.targets
    batch = {"input_ids": ids, "labels": labels} | ({"shift_labels": labels} if causal else {})
    if lengths.min() < lengths.max():
        batch["attention_mask"] = np.arange(lengths.max()) < lengths[:, None]
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def stepper(model, weight_decay, beta2):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    matrices, vectors = ([weight for weight in trained if weight.dim() == rank] for rank in (2, 1))
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, beta2), fused=True)
    model.train()

    def step(examples, lr):
        loss = model(**padded_batch(examples, causal=model.config.model_type != "bert")).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
