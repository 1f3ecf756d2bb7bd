"""Prints, as JSON, what the transformers on this process's path makes of each folder named."""

import json
import sys

import torch
import transformers

PROMPT = "12 squared is 144, and é 日本 cubed is"
NEW_TOKENS = 10


@torch.no_grad()
def read(folder):
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32, attn_implementation="eager"
    )
    assert not any(problems.values()), problems
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    text = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0]
    messages = [{"role": "user", "content": "hi"}]
    return {
        "ids": inputs["input_ids"][0].tolist(),
        "decoded": tokenizer.decode(inputs["input_ids"][0]),
        "logits": model(**inputs).logits[0].tolist(),
        "new": text[inputs["input_ids"].shape[1] :].tolist(),
        "length": model.config.max_position_embeddings,
        "stops": model.generation_config.eos_token_id,
        "chat": tokenizer.chat_template and tokenizer.apply_chat_template(messages, tokenize=False),
    }


if __name__ == "__main__":
    found = {folder: read(folder) for folder in sys.argv[1:]}
    print(json.dumps(found | {"version": transformers.__version__}))
