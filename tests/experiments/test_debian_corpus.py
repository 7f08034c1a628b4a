import gzip
import io
import tarfile

import hydra_jax
from experiments import debian_corpus


def manual(subject, lines=40):
    return "".join(f"This is what the manual of {subject} says in its line {'i' * line}.\n" for line in range(lines))


def archive(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_only_readable_manuals_and_source_are_taken():
    files = {
        "a.txt": manual("a").encode(),
        "b.el.gz": gzip.compress(manual("b").encode()),
        "c.png": manual("c").encode(),
        "latin.txt": manual("é").encode("latin-1"),
        "table.h": b"1234, 5678,\n" * 200,
        "minified.php": b"x" * 2000 + b"\n",
        "short.py": b"pass\n",
    }
    assert list(debian_corpus.texts_in(archive(files))) == [manual("a"), manual("b")]


def test_near_copies_are_left_out_and_the_cap_holds():
    texts = [manual("a"), manual("a") + manual("b", 10), manual("a", 10) + manual("c"), manual("d")]
    kept = list(debian_corpus.new_texts(texts, set(), len(texts[0] + texts[2] + texts[3]) - 1))
    assert kept == [texts[0], texts[2]]


def test_training_keeps_no_copy_of_a_validation_text(tmp_path, monkeypatch):
    def download(package):
        return archive({"own.txt": manual(package).encode(), "shared.txt": manual("all").encode()})

    monkeypatch.setattr(debian_corpus, "download", download)
    debian_corpus.write(tmp_path / "corpus")
    corpus = hydra_jax.data.open_corpus(hydra_jax.data.DataConfig(data=str(tmp_path / "corpus")))
    assert sorted(corpus.validation(10**9)) == sorted(map(manual, ["all", *debian_corpus.VALIDATION.split()]))
    assert sorted(corpus.sample(10**9)) == sorted(map(manual, debian_corpus.TRAINING.split()))
