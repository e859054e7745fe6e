import time

from benchmarks import common, features, results

parser = common.parser(features.__doc__, [], features.CASES, rounds=5)
parser.add_argument("--model", choices=[common.SMOL, common.SMOL_360M], default=common.SMOL, help="a Llama")
parser.add_argument("--seconds", type=common.positive, default=1, help="no round of a row starts after this")
options = parser.parse_args()
for name in options.rows:
    start = time.perf_counter()
    figures = features.measure(options.model, features.CASES[name], options.rounds, options.seconds)
    results.store(options.results, "features", options.model, name, figures, "transformers", "torch")
    print(name, f"{figures['ratio']:.2f}x in {time.perf_counter() - start:.0f} s", flush=True)
print(features.render(options.results))
