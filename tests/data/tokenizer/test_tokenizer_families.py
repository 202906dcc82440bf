"""Small tokenizers in the files of Qwen, MPNet and DeBERTa, against AutoTokenizer."""

import json

import pytest
import transformers
from tokenizers import ByteLevelBPETokenizer

from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import InputError
from tests.data.tokenizer.test_tokenizer_published import TEXTS, assert_agree

LETTERS = sorted(set("".join(TEXTS[:2]).lower()) - set(" \n\t"))


def qwen_files(folder):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXTS, min_frequency=1, special_tokens=["<|endoftext|>"], show_progress=False)
    trained.save_model(str(folder))


def mpnet_files(folder):
    special = ["<s>", "<pad>", "</s>", "<unk>", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    (folder / "vocab.txt").write_text("\n".join([*special, *LETTERS, *(f"##{own}" for own in LETTERS), "<mask>"]))


def deberta_files(folder):
    special = [(token, 0.0) for token in ("[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]")]
    pieces = [(piece, -1.0) for piece in ("▁", "▁long", *LETTERS)]
    transformers.DebertaV2Tokenizer(vocab=special + pieces).backend_tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("family", "write"),
    [("qwen2", qwen_files), ("qwen3", qwen_files), ("mpnet", mpnet_files), ("deberta-v2", deberta_files)],
)
def test_ids_and_roles_agree_where_no_settings_name_them(family, write, tmp_path):
    folders = [tmp_path / name for name in ("bare", "theirs", "ours")]
    for folder in folders:
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps({"model_type": family}))
    write(folders[0])
    transformers.AutoTokenizer.from_pretrained(folders[0]).save_pretrained(folders[1])
    Tokenizer.load(folders[0]).save(folders[2])
    for folder in folders:
        assert_agree(Tokenizer.load(folder), folder)


def test_a_sentencepiece_file_alone_gets_a_way_out(tmp_path):
    (tmp_path / "spm.model").touch()
    with pytest.raises(InputError, match=r"only a SentencePiece file .* as docs/models.md shows"):
        Tokenizer.load(tmp_path)
