"""A pretrained model says the same with opkiln's norms as with its own."""

import opkiln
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


class SwappedNorm(torch.nn.Module):
    def __init__(self, original):
        super().__init__()
        self.weight, self.eps, self.calls = original.weight, original.variance_epsilon, 0

    def forward(self, hidden):
        self.calls += 1
        return opkiln.rms_norm(hidden, self.weight, eps=self.eps)


def test_greedy_tokens_are_unchanged(pretrained):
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
    names = [name for name, each in model.named_modules() if "RMSNorm" in type(each).__name__]
    for name in names:
        model.set_submodule(name, SwappedNorm(model.get_submodule(name)))
    tokens = generate()
    print(tokenizer.decode(tokens))

    assert len(names) == 2 * model.config.num_hidden_layers + 1
    assert {model.get_submodule(name).calls for name in names} == {NEW_TOKENS}
    assert len(tokens) == NEW_TOKENS
    assert tokens == expected
