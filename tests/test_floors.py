"""Every dependency has a floor, and one short run uses each. `.ci/lowest` runs these on them."""

import json
import tomllib

import fsspec
from packaging.requirements import Requirement

import ray_bpe

from helpers import ROOT, run_cli, tokenizer_files
from stores import S3Proxy, s3_server
from tabular import read


def test_every_dependency_and_extra_has_a_floor():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = {
        name: needs for name, needs in project["optional-dependencies"].items() if name != "dev"
    }
    for requirement in map(Requirement, sum(extras.values(), project["dependencies"])):
        assert any(bound.operator == ">=" for bound in requirement.specifier), requirement
    assert f"'.[{','.join(extras)}]'" in (ROOT / ".ci/lowest").read_text()


def test_ray_trains_from_s3_to_s3_as_threads_do_on_disk(corpus, clean_files, tmp_path):
    with s3_server() as address, S3Proxy(address) as store:
        store.put("corpus/a.txt", corpus.read_bytes())
        settings = {"inputs": f"{store.root}/corpus", "output": f"{store.root}/out", "workers": 2}
        settings |= {f"{side}_storage_options": store.options for side in ("input", "output")}
        (file := tmp_path / "settings.yaml").write_text(json.dumps(settings))
        run_cli("train", "--config", file, "--vocab-size", 500, "--address", "local")
        fsspec.filesystem("s3", **store.options).get(f"{store.root}/out/", f"{tmp_path}/out/", True)
    assert tokenizer_files(tmp_path / "out") == clean_files


def test_a_model_of_sentencepieces_is_written_and_read(corpus, tmp_path):
    trained = ray_bpe.train(corpus, sentencepiece="default", vocab_size=200, output=tmp_path / "o")
    assert ray_bpe.load(tmp_path / "o/tokenizer.model").encode("ﬁle") == trained.encode("file")


def test_wet_is_read(tmp_path):
    record = b"WARC/1.0\r\nWARC-Type: conversion\r\nContent-Length: 2\r\n\r\nab\r\n\r\n"
    (tmp_path / "a.wet").write_bytes(record)
    assert read(tmp_path / "a.wet", where="WARC-Type: conversion")[0] == ["ab"]


def test_a_report_is_printed_and_written(corpus, clean_files, tmp_path):
    (model := tmp_path / "model.json").write_bytes(clean_files["model.json"])
    result = run_cli("eval", model, "--input", corpus, "--html", tmp_path / "report.html")
    assert "500" in result.stdout and "<table" in (tmp_path / "report.html").read_text()
