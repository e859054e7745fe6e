"""Downloads the models and the text, and converts the models for the peers, so that no run waits for it."""

from benchmarks import common, text
from benchmarks.common import GPT2, PYTHIA, SMOL
from benchmarks.contestants import ctranslate, llama


def main() -> None:
    print(text.file())
    for model in common.parser(__doc__, [SMOL, GPT2, PYTHIA]).parse_args().models:
        print(llama.converted(model, "F16"), llama.converted(model, "Q8_0"), sep="\n")
        print(ctranslate.converted(model))


if __name__ == "__main__":
    main()
