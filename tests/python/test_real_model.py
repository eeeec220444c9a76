"""A pretrained model says the same on opkiln as on transformers' own code."""

import pytest
import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 64


@pytest.fixture
def device():
    return torch.device("cpu")


@pytest.fixture
def pretrained():
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{MODEL} is unavailable: {error}")
    return tokenizer, model


def test_greedy_tokens_are_unchanged(pretrained):
    from opkiln.transformers import convert

    tokenizer, model = pretrained
    chat = [{"role": "user", "content": "Explain in detail how a kiln turns clay into pottery."}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )

    def generate():
        tokens = model.generate(
            **prompt, do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS
        )
        return tokens[0, prompt["input_ids"].size(1) :].tolist()

    expected = generate()
    convert(model)
    tokens = generate()
    print(tokenizer.decode(tokens))

    assert len(tokens) == NEW_TOKENS
    assert tokens == expected
