"""`python -m tests.fuzz guard|ledger FOLDER [libFuzzer's flags]`. The corpus and any find go into FOLDER."""

import importlib
import sys
from pathlib import Path

import atheris

name, folder, *flags = sys.argv[1:]
with atheris.instrument_imports(include=["proxy"]):
    target = importlib.import_module(f"tests.fuzz.{name}")

corpus, words = Path(folder, name), Path(folder, f"{name}.dict")
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(target.SEEDS):
    (corpus / f"seed-{number}").write_bytes(seed)
escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in target.WORDS)
words.write_text("".join(f'"{word}"\n' for word in escaped))

usual = [f"-dict={words}", f"-artifact_prefix={folder}/{name}-", "-timeout=10", "-rss_limit_mb=1024"]
atheris.Setup([sys.argv[0], str(corpus), *usual, *flags], target.check)
atheris.Fuzz()
