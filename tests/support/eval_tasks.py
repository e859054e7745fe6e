"""Small local tasks for lm-evaluation-harness, one of each kind."""

import json

DOCS = [
    {"question": "A cat is", "choices": ["an animal", "a", "b", "a table"], "answer": 0},
    {"question": "Two and two ", "choices": ["five", "four", "four", "fourteen"], "answer": 1},
    {"question": "Café, thé 🙂?", "choices": ["oui", "non merci"], "answer": 0},
    {"question": "A long story, " * 9 + "and then", "choices": ["it ends", "x", "it goes on"], "answer": 2},
    {"question": "<s>It has a BOS", "choices": ["yes", "no"], "answer": 0},
    {"question": "", "choices": ["No context", "at all"], "answer": 1},
]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{question}} {{choices[answer]}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["w", "\n\n"], "max_gen_toks": 10, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def config(folder, name, **changes):
    """A task's config. Its data and the datasets library's cache are in `folder`."""
    data = folder / "docs.jsonl"
    if not data.exists():
        data.write_text("".join(json.dumps(doc) + "\n" for doc in DOCS))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    shared = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    return shared | {"doc_to_text": "{{question}}"} | TASKS[name] | changes
