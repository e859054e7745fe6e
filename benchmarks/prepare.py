"""Downloads the models and the text, and converts the models for the peers, so that no run waits for it."""

from benchmarks import common, q4_0, text
from benchmarks.contestants import ctranslate, llama, openvino


def main() -> None:
    models = common.parser(__doc__, list(common.HUB_IDS)).parse_args().models
    print(text.file())
    for model in models:
        for kind in "F16", "BF16", "Q8_0", "Q4_0":
            print(llama.converted(model, kind))
        for kind in "fp16", "int8", "int4":
            print(openvino.converted(model, kind))
        print(ctranslate.converted(model), q4_0.converted(model), sep="\n")


if __name__ == "__main__":
    main()
