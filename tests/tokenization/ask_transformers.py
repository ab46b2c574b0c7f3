"""Run where transformers is installed. Given folders and texts as JSON, it prints what each way to load them gives."""

import json
import sys
from pathlib import Path

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES


def answer(folder, texts, saved):
    auto = AutoTokenizer.from_pretrained(folder)
    auto.save_pretrained(saved)
    found = {"size": len(auto), "bos": auto.bos_token_id, "eos": auto.eos_token_id, "saved": str(saved)}
    found["auto"] = auto(texts, add_special_tokens=False)["input_ids"]
    if (path := Path(folder, "tokenizer.json")).exists():
        bare = tokenizers.Tokenizer.from_file(str(path))
        bare.no_padding(), bare.no_truncation()
        found["bare"] = [encoding.ids for encoding in bare.encode_batch(texts, add_special_tokens=False)]
        if path.stat().st_size < 100_000:
            generic = PreTrainedTokenizerFast.from_pretrained(folder)
            found["generic"] = generic(texts, add_special_tokens=False)["input_ids"]
    return found


if __name__ == "__main__":
    folders, texts = json.load(sys.stdin)
    answers = {name: answer(folder, texts, Path(sys.argv[1], name)) for name, folder in folders.items()}
    print(json.dumps([answers, TOKENIZER_MAPPING_NAMES]))
