"""Streams a model's reply to one message. Other options go to the llama program.

python examples/llama/chat.py FOLDER "Why does clay crack?" --temperature 0.7
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from transformers import AutoTokenizer

BUILD = Path(__file__).resolve().parents[2] / "build"


def find_program():
    """OPKILN_LLAMA, or else the newest one under build/."""
    if named := os.environ.get("OPKILN_LLAMA"):
        return Path(named)
    built = [*BUILD.glob("examples/llama/llama"), *BUILD.glob("*/examples/llama/llama")]
    if not built:
        raise FileNotFoundError("no llama program: run `make llama`, or set OPKILN_LLAMA")
    return max(built, key=lambda path: path.stat().st_mtime)


def encode(tokenizer, message):
    if not tokenizer.chat_template:
        return tokenizer.encode(message)
    chat = [{"role": "user", "content": message}]
    encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    return encoded["input_ids"]


def stream_reply(tokenizer, lines):
    ids, shown = [], 0
    for line in lines:
        ids.append(int(line))
        text = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        text = text.rstrip("\ufffd")  # The rest of this character is in the next token.
        print(text[shown:], end="", flush=True)
        shown = max(shown, len(text))
    print()


def main(words):
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="a Hugging Face folder, with its tokenizer")
    parser.add_argument("message")
    arguments, options = parser.parse_known_args(words)
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")

    command = [find_program(), arguments.folder, "--prompts", "-", *options]
    tokenizer = AutoTokenizer.from_pretrained(arguments.folder)
    prompt = " ".join(map(str, encode(tokenizer, arguments.message)))
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as program:
        print(prompt, file=program.stdin)
        program.stdin.close()
        stream_reply(tokenizer, program.stdout)
    return program.returncode


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except (OSError, ValueError) as error:
        sys.exit(f"chat.py: {error}")
