"""Run where transformers is installed. It saves a tokenizer for each template, and prints what each row gives."""

import json
import sys

from transformers import AddedToken, AutoTokenizer


def answer(tokenizer, row):
    tagged = "endgeneration" in tokenizer.chat_template
    try:
        options = {"tools": row.get("tools"), "return_assistant_tokens_mask": tagged, "sanitize_control_tokens": False}
        found = tokenizer.apply_chat_template(row["messages"], return_dict=True, **options)
    except Exception as error:
        return {"error": str(error)}
    return {"ids": found["input_ids"], "mask": found.get("assistant_masks")}


def answers(case, rows):
    tokenizer = AutoTokenizer.from_pretrained(case["base"], **case.get("roles", {}))
    tokenizer.add_tokens([AddedToken(each, special=True, **case.get("flags", {})) for each in case["controls"]], True)
    tokenizer.chat_template = case["template"] or tokenizer.chat_template
    tokenizer.save_pretrained(case["saved"])
    tokenizer = AutoTokenizer.from_pretrained(case["saved"])
    return [answer(tokenizer, row) for row in rows]


if __name__ == "__main__":
    cases, rows = json.load(sys.stdin)
    print(json.dumps({name: answers(case, rows) for name, case in cases.items()}))
